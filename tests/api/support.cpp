#include "tests/api/support.hpp"

#include <fmt/format.h>

#include <utility>

#include "testkit/compare.hpp"

namespace anyattn::tests {

std::string refusal(const std::function<void()>& call, anyattn_status status) {
  try {
    call();
  } catch (const Error& error) {
    return error.status() == status ? error.what()
                                    : fmt::format("status {}: {}", static_cast<int>(error.status()), error.what());
  }
  return "the call succeeded";
}

Problem::Problem(Device where, const testkit::Case& spec)
    : device(std::move(where)),
      inputs(inputs_of(spec)),
      q(tensor(inputs.q)),
      k(tensor(inputs.k)),
      v(tensor(inputs.v)),
      d_out(tensor(inputs.d_out)) {
  operands = {.q = q, .k = k, .v = v, .d_out = d_out};
  operands.out = results.out = Tensor(device, d_out.shape(), spec.dtype);
  operands.lse = results.lse = Tensor(device, lse_shape(q, Layout::bhsd), DType::f32);
  operands.dq = results.dq = Tensor(device, q.shape(), spec.dtype);
  operands.dk = results.dk = Tensor(device, k.shape(), spec.dtype);
  operands.dv = results.dv = Tensor(device, v.shape(), spec.dtype);
  clear(Pass::forward);
  clear(Pass::backward);
}

Tensor Problem::tensor(const testkit::Array<float>& values) const {
  return Tensor::from_host(device, values.values(), {values.extents().begin(), values.extents().end()}, inputs.dtype);
}

std::vector<Tensor> Problem::outputs(Pass pass) const {
  if (pass == Pass::forward) return {results.out, results.lse};
  return {results.dq, results.dk, results.dv};
}

void Problem::clear(Pass pass) const {
  for (const Tensor& output : outputs(pass)) {
    const std::vector<uint8_t> nans(output.buffer().size(), 0xff);
    output.buffer().upload(nans.data(), nans.size());
  }
}

std::vector<std::byte> Problem::bytes(Pass pass) const {
  std::vector<std::byte> all;
  for (const Tensor& output : outputs(pass)) {
    const std::vector<std::byte> more = output.to_bytes();
    all.insert(all.end(), more.begin(), more.end());
  }
  return all;
}

std::string Problem::faults(Pass pass) const {
  const testkit::Reference expected = reference(inputs, pass);
  std::string all;
  const auto judge = [&](const char* name, const testkit::Expected& right, const Tensor& output) {
    const testkit::Verdict verdict = compare(right, output.to_host());
    if (verdict.wrong > 0) all += fmt::format("{} {}: {}\n", device.name(), name, describe(verdict));
  };
  if (pass == Pass::forward) {
    judge("out", expected.out, results.out);
    judge("lse", expected.lse, results.lse);
  } else {
    judge("dq", expected.dq, results.dq);
    judge("dk", expected.dk, results.dk);
    judge("dv", expected.dv, results.dv);
  }
  return all;
}

}  // namespace anyattn::tests
