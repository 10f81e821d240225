#include "array.hpp"

#include <algorithm>
#include <anyattn/tensor.hpp>
#include <array>
#include <memory>

#include "errors.hpp"

namespace anyattn::python {
namespace {

struct KnownType {
  anyattn_dtype ours;
  uint8_t code;
  uint8_t bits;
};

constexpr std::array<KnownType, 8> kKnownTypes = {{{ANYATTN_F32, kDLFloat, 32},
                                                   {ANYATTN_F16, kDLFloat, 16},
                                                   {ANYATTN_BF16, kDLBfloat, 16},
                                                   {ANYATTN_I32, kDLInt, 32},
                                                   {ANYATTN_I64, kDLInt, 64},
                                                   {ANYATTN_BOOL, kDLBool, 8},
                                                   {ANYATTN_E4M3, kDLFloat8_e4m3fn, 8},
                                                   {ANYATTN_U8, kDLUInt, 8}}};

std::string attribute_text(nb::handle object, const char* attribute) {
  return nb::str(nb::getattr(object, attribute, nb::str("unknown"))).c_str();
}

anyattn_dtype dtype_of(std::string_view name, nb::handle object, DLDataType dtype) {
  for (const KnownType& known : kKnownTypes) {
    if (dtype.code == known.code && dtype.bits == known.bits && dtype.lanes == 1) return known.ours;
  }
  if (dtype.code == kDLFloat && dtype.bits == 64) {
    raise_type_error(
        "{} is float64, but anyattn computes on float32, float16 and bfloat16: convert it, as with "
        "astype(numpy.float32) or .float()",
        name);
  }
  raise_type_error("{} has dtype {}, which anyattn does not take", name, attribute_text(object, "dtype"));
}

Place place_of(std::string_view name, nb::handle object, DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return {};
  if (device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged) return {device.device_id};
  raise_value_error("{} is on {}, but must be in host or CUDA memory, or with all the others on PyTorch's mps", name,
                    attribute_text(object, "device"));
}

Array described(std::string_view name, nb::handle object, const DLTensor& given) {
  if (given.ndim > ANYATTN_MAX_RANK) {
    raise_value_error("{} has {} axes, but no operand has more than 4", name, given.ndim);
  }
  Array array;
  array.place = place_of(name, object, given.device);
  array.tensor.data = given.data;
  array.tensor.byte_offset = given.byte_offset;
  array.tensor.dtype = dtype_of(name, object, given.dtype);
  array.tensor.rank = given.ndim;
  std::copy_n(given.shape, given.ndim, array.tensor.shape);
  std::copy_n(given.strides, given.ndim, array.tensor.strides);
  return array;
}

Array described(std::string_view name, nb::handle object, MpsTensor& given, MpsBuffers& buffers) {
  Array array = described(name, object,
                          {.data = buffers.handle_of(given.buffer),
                           .device = {kDLCPU, 0},
                           .ndim = static_cast<int32_t>(given.shape.size()),
                           .dtype = {given.dtype_code, given.dtype_bits, 1},
                           .shape = given.shape.data(),
                           .strides = given.strides.data(),
                           .byte_offset = given.byte_offset});
  array.place = {Place::kMps};
  return array;
}

nb::ndarray<nb::ro> exported(std::string_view name, nb::handle object, Access access) {
  if (nb::ndarray<> writable; access == Access::written && nb::try_cast(object, writable, false)) {
    return nb::ndarray<nb::ro>(writable);
  }
  nb::ndarray<nb::ro> readable;
  if (object.is_none() || !nb::try_cast(object, readable, false)) {
    raise_type_error("{}, a {} of dtype {}, cannot be read through DLPack", name, nb::inst_name(object).c_str(),
                     attribute_text(object, "dtype"));
  }
  if (access == Access::written) raise_value_error("{} is read-only, but results are written to it", name);
  return readable;
}

// Gives the dtype for which unsigned integers of this width stand.
DLDataType meant_by(uint8_t bits) { return {bits == 8 ? uint8_t{kDLFloat8_e4m3fn} : uint8_t{kDLBfloat}, bits, 1}; }

Array through_capsule(std::string_view name, nb::handle object, Access access) {
  const bool is_bits = nb::isinstance<nb::tuple>(object);
  const nb::ndarray<nb::ro> given = exported(name, is_bits ? nb::object(object[0]) : object, access);
  const nb::dlpack::dtype dtype = given.dtype();
  Array array = described(name, object,
                          {.data = given.data_handle(),
                           .device = {static_cast<DLDeviceType>(given.device_type()), given.device_id()},
                           .ndim = static_cast<int32_t>(given.ndim()),
                           .dtype = is_bits ? meant_by(dtype.bits) : DLDataType{dtype.code, dtype.bits, dtype.lanes},
                           .shape = const_cast<int64_t*>(given.shape_ptr()),
                           .strides = const_cast<int64_t*>(given.stride_ptr()),
                           .byte_offset = given.byte_offset()});
  array.owner = given;
  return array;
}

const DLPackExchangeAPI* exchange_api(nb::handle capsule) {
  const auto* api = static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (api == nullptr) nb::raise_python_error();
  while (api != nullptr && api->header.version.major != DLPACK_MAJOR_VERSION) {
    api = reinterpret_cast<const DLPackExchangeAPI*>(api->header.prev_api);
  }
  if (api == nullptr || api->dltensor_from_py_object_no_sync == nullptr) {
    raise_type_error("the arrays' library does not offer version 1 of DLPack's exchange API");
  }
  return api;
}

// Raises a TypeError from the exception that is set.
[[noreturn]] void raise_unreadable(std::string_view name, nb::handle object) {
  nb::python_error cause;
  nb::raise_from(cause, PyExc_TypeError, "%s, with layout %s on %s, cannot be read through DLPack",
                 std::string(name).c_str(), attribute_text(object, "layout").c_str(),
                 attribute_text(object, "device").c_str());
}

}  // namespace

Importer::Importer(nb::handle exchange) {
  if (PyCapsule_CheckExact(exchange.ptr())) {
    exchange_ = exchange_api(exchange);
  } else if (!exchange.is_none()) {
    to_capsule_ = exchange;
  }
}

Array Importer::operator()(std::string_view name, nb::handle object, Access access) const {
  if (exchange_ != nullptr) {
    DLTensor given;
    if (exchange_->dltensor_from_py_object_no_sync(object.ptr(), &given) != 0) raise_unreadable(name, object);
    return described(name, object, given);
  }
  if (!to_capsule_.is_valid()) return through_capsule(name, object, access);
  nb::object capsule = nb::steal(PyObject_CallFunctionObjArgs(to_capsule_.ptr(), object.ptr(), nullptr));
  if (capsule.is_valid() && nb::isinstance<MpsTensor>(capsule)) {
    return described(name, object, nb::cast<MpsTensor&>(capsule), mps_buffers_);
  }
  const bool is_bits = capsule.is_valid() && nb::isinstance<nb::tuple>(capsule);
  if (is_bits) capsule = nb::object(capsule[0]);
  const void* managed = capsule.is_valid() ? PyCapsule_GetPointer(capsule.ptr(), "dltensor") : nullptr;
  if (managed == nullptr) raise_unreadable(name, object);
  DLTensor given = static_cast<const DLManagedTensor*>(managed)->dl_tensor;
  if (is_bits) given.dtype = meant_by(given.dtype.bits);
  return described(name, object, given);
}

uintptr_t current_stream(nb::handle exchange, int32_t cuda_index) {
  void* stream = nullptr;
  if (exchange_api(exchange)->current_work_stream(kDLCUDA, cuda_index, &stream) != 0) nb::raise_python_error();
  return reinterpret_cast<uintptr_t>(stream);
}

nb::ndarray<nb::array_api> empty_beside(nb::handle like, const std::vector<int64_t>& shape, bool f32) {
  const Array model = Importer()("q", like, Access::read);
  const int32_t own = model.tensor.dtype == ANYATTN_E4M3 ? ANYATTN_BF16 : model.tensor.dtype;
  const int32_t dtype = f32 ? ANYATTN_F32 : own;
  auto tensor = std::make_unique<Tensor>(Device::open(model.place.name()), shape, static_cast<DType>(dtype));
  const nb::capsule owner(tensor.get(), [](void* owned) noexcept { delete static_cast<Tensor*>(owned); });
  const KnownType known = *std::ranges::find(kKnownTypes, dtype, &KnownType::ours);
  const std::vector<size_t> extents(shape.begin(), shape.end());
  return {tensor.release()->data(),
          extents.size(),
          extents.data(),
          owner,
          nullptr,
          {known.code, known.bits, 1},
          model.place.is_host() ? kDLCPU : kDLCUDA,
          std::max(model.place.cuda_index, 0)};
}

}  // namespace anyattn::python
