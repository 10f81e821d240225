#include "staging.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <vector>

namespace anyattn::python {
namespace {

std::byte* origin(const anyattn_tensor& tensor) { return static_cast<std::byte*>(tensor.data) + tensor.byte_offset; }

int64_t element_bytes(const anyattn_tensor& tensor) { return static_cast<int64_t>(anyattn_dtype_size(tensor.dtype)); }

// A broadcast axis stores one element.
int64_t stored_extent(const anyattn_tensor& tensor, int axis) {
  return tensor.strides[axis] == 0 ? std::min<int64_t>(tensor.shape[axis], 1) : tensor.shape[axis];
}

// Calls `visit(address, bytes)` for each run of adjacent elements, in row-major order.
template <class Visit>
void for_each_run(const anyattn_tensor& tensor, std::byte* address, int axis, const Visit& visit) {
  const int64_t size = element_bytes(tensor);
  if (axis >= std::min(tensor.rank, ANYATTN_MAX_RANK)) {
    visit(address, size);
  } else if (axis == tensor.rank - 1 && tensor.strides[axis] == 1) {
    visit(address, tensor.shape[axis] * size);
  } else {
    for (int64_t index = 0; index < stored_extent(tensor, axis); ++index) {
      for_each_run(tensor, address + (index * tensor.strides[axis] * size), axis + 1, visit);
    }
  }
}

}  // namespace

Staged::Staged(const Device& device, const anyattn_tensor& host) : host_(host), copy_(host) {
  anyattn_tensor row_major = host;
  int64_t count = 1;
  int64_t span = 1;
  int64_t before_origin = 0;
  for (int axis = host.rank - 1; axis >= 0; --axis) {
    if (host.strides[axis] != 0) row_major.strides[axis] = count;
    count *= stored_extent(host, axis);
    const int64_t reach = std::max<int64_t>(host.shape[axis] - 1, 0) * host.strides[axis];
    span += std::abs(reach);
    before_origin += std::max<int64_t>(-reach, 0);
  }
  if (count == 0) before_origin = span = 0;  // An empty tensor's other axes may be too long to walk through.
  compacted_ = count < span;
  if (compacted_) copy_ = row_major;
  buffer_ = Buffer(device, static_cast<size_t>(std::min(count, span) * element_bytes(host)));
  copy_.data = buffer_.data();
  copy_.byte_offset = compacted_ ? 0 : static_cast<uint64_t>(before_origin * element_bytes(host));
}

void Staged::upload() const {
  if (!compacted_) {
    buffer_.upload(origin(host_) - copy_.byte_offset, buffer_.size());
    return;
  }
  std::vector<std::byte> compact;
  compact.reserve(buffer_.size());
  for_each_run(host_, origin(host_), 0,
               [&](const std::byte* run, int64_t bytes) { compact.insert(compact.end(), run, run + bytes); });
  buffer_.upload(compact.data(), compact.size());
}

void Staged::download() const {
  if (!compacted_) {
    buffer_.download(origin(host_) - copy_.byte_offset, buffer_.size());
    return;
  }
  std::vector<std::byte> compact(buffer_.size());
  buffer_.download(compact.data(), compact.size());
  const std::byte* next = compact.data();
  for_each_run(host_, origin(host_), 0, [&](std::byte* run, int64_t bytes) {
    std::copy_n(next, bytes, run);
    next += bytes;
  });
}

}  // namespace anyattn::python
