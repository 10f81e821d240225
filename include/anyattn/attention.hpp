// These calls are the convenient form: they allocate their results and scratch memory.
#pragma once

#include <anyattn/anyattn.h>

#include <anyattn/device.hpp>
#include <anyattn/options.hpp>
#include <anyattn/tensor.hpp>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace anyattn {

struct Output {
  Tensor out, lse;
};

// dbias is present on request, and the others where the call has their operand.
struct Gradients {
  Tensor dq, dk, dv, dbias, dsinks, d_relative_bias;
};

enum class BiasGrad : uint8_t { skip, compute };

// Gives the shape of the lse that goes with a q or an out. Three axes mean a varlen batch.
inline Shape lse_shape(const View& rows, Layout layout) {
  Shape shape = rows.shape();
  if (shape.size() == 3) return {shape[1], shape[0]};
  if (shape.size() != 4) return {};  // The library then refuses `rows` by name.
  return layout == Layout::bshd ? Shape{shape[0], shape[2], shape[1]} : Shape{shape[0], shape[1], shape[2]};
}

// Gives the shape of the out that goes with q and v. The last axis of a v in blocks counts bytes.
inline Shape out_shape(const View& q, const View& v, Format v_format = Format::by_dtype) {
  Shape shape = q.shape();
  if (q.rank() == 0 || v.rank() == 0) return shape;  // The library then refuses them by name.
  shape.back() = v.shape().back();
  if (v_format != Format::by_dtype) shape.back() = shape.back() / (v_format == Format::q8_0 ? 34 : 18) * 32;
  return shape;
}

inline DType out_dtype(const View& q) { return q.dtype() == DType::e4m3 ? DType::bf16 : q.dtype(); }

class Attention {
 public:
  explicit Attention(Device device, Options options = {}) : device_(std::move(device)), options_(std::move(options)) {}

  // `more` carries optional inputs, such as {.kv_lengths = lengths}.
  [[nodiscard]] Output forward(const View& q, const View& k, const View& v, Operands more = {}) const {
    Output result;
    if (q) {
      result = {{device_, out_shape(q, v, options_.v_format), out_dtype(q)},
                {device_, lse_shape(q, options_.layout), DType::f32}};
    }
    more.q = q;
    more.k = k;
    more.v = v;
    more.out = result.out;
    more.lse = result.lse;
    run(Pass::forward, more);
    return result;
  }

  [[nodiscard]] Gradients backward(const View& d_out, const View& q, const View& k, const View& v, const View& out,
                                   const View& lse, Operands more = {}, BiasGrad bias_grad = BiasGrad::skip) const {
    Gradients result{like(q),          like(k),
                     like(v),          bias_grad == BiasGrad::compute ? like(more.bias) : Tensor(),
                     like(more.sinks), like(more.relative_bias)};
    more.q = q;
    more.k = k;
    more.v = v;
    more.out = out;
    more.lse = lse;
    more.d_out = d_out;
    more.dq = result.dq;
    more.dk = result.dk;
    more.dv = result.dv;
    more.dbias = result.dbias;
    more.dsinks = result.dsinks;
    more.d_relative_bias = result.d_relative_bias;
    run(Pass::backward, more);
    return result;
  }

  // Writes into the caller's outputs.
  void run(Pass pass, const Operands& operands, const Launch& launch = {}) const {
    const anyattn_options c_options = options_.c();
    const anyattn_operands c_operands = operands.c();
    const anyattn_launch c_launch = launch.c();
    check(anyattn_run(device_.c(), static_cast<int32_t>(pass), &c_options, &c_operands, &c_launch));
  }

 private:
  [[nodiscard]] Tensor like(const View& view) const {
    return view ? Tensor(device_, view.shape(), view.dtype()) : Tensor();
  }

  Device device_;
  Options options_;
};

// Refuses bad lengths, varlen offsets, page numbers and key indices in host memory. anyattn.h says which operands it
// reads.
inline void check_indices(Pass pass, const Options& options, const Operands& operands) {
  const anyattn_options c_options = options.c();
  const anyattn_operands c_operands = operands.c();
  check(anyattn_check_indices(static_cast<int32_t>(pass), &c_options, &c_operands));
}

// A Part is the result over some of the keys.
struct Part {
  View out, lse;
};

// Combines results over disjoint sets of keys into `whole`, the result over all of them.
inline void merge(const Device& device, std::span<const Part> parts, const Part& whole, Layout layout = Layout::bhsd,
                  void* stream = nullptr) {
  std::vector<anyattn_tensor> outs;
  std::vector<anyattn_tensor> lses;
  for (const Part& part : parts) {
    outs.push_back(part.out.c());
    lses.push_back(part.lse.c());
  }
  const anyattn_merge_operands operands{.size = sizeof(anyattn_merge_operands),
                                        .count = parts.size(),
                                        .outs = outs.data(),
                                        .lses = lses.data(),
                                        .out = whole.out.c(),
                                        .lse = whole.lse.c(),
                                        .layout = static_cast<int32_t>(layout),
                                        .reserved = 0};
  const anyattn_launch launch = Launch{.stream = stream}.c();
  check(anyattn_merge(device.c(), &operands, &launch));
}

}  // namespace anyattn
