// A call's attribute `operands` names its arguments and then its results, with a space between names. One more result,
// the last, is the workspace.
#include "handlers.hpp"

#include <fmt/format.h>
#include <xla/ffi/api/ffi.h>

#include <algorithm>
#include <anyattn/device.hpp>
#include <anyattn/error.hpp>
#include <exception>
#include <span>
#include <string_view>

#include "../plans.hpp"
#include "problem.hpp"

namespace anyattn::python::xla {
namespace {

namespace ffi = ::xla::ffi;

anyattn_dtype dtype_of(std::string_view name, ffi::DataType dtype) {
  switch (dtype) {
    case ffi::F32: return ANYATTN_F32;
    case ffi::F16: return ANYATTN_F16;
    case ffi::BF16: return ANYATTN_BF16;
    case ffi::S32: return ANYATTN_I32;
    case ffi::PRED: return ANYATTN_BOOL;
    case ffi::F8E4M3FN: return ANYATTN_E4M3;
    case ffi::U8: return ANYATTN_U8;
    default: throw Error(ANYATTN_INVALID_ARGUMENT, fmt::format("{} has a dtype that anyattn does not take", name));
  }
}

// Adds the buffer under the first of `names`, and removes that name.
void add_next(Problem& problem, std::string_view& names, const ffi::AnyBuffer& buffer) {
  const std::string_view name = names.substr(0, names.find(' '));
  names.remove_prefix(std::min(name.size() + 1, names.size()));
  const std::span<const int64_t> shape(buffer.dimensions().begin(), buffer.dimensions().size());
  if (buffer.element_type() == ffi::U32) {
    problem.add_words(name, shape, buffer.untyped_data());
  } else {
    problem.add(name, dtype_of(name, buffer.element_type()), shape, buffer.untyped_data());
  }
}

template <class Value>
Value decoded(const ffi::ErrorOr<Value>& buffer) {
  if (!buffer.has_value()) throw Error(ANYATTN_INVALID_ARGUMENT, buffer.error().message());
  return *buffer;
}

void run(Place place, void* stream, const Problem& problem, const ffi::AnyBuffer& workspace) {
  const anyattn_operands operands = problem.operands();
  const anyattn_launch launch =
      Launch{.stream = stream, .workspace = workspace.untyped_data(), .workspace_bytes = workspace.size_bytes()}.c();
  const KeptPlan kept = plan_for(place, problem.pass(), problem.options(), operands);
  if (kept.workspace_bytes <= launch.workspace_bytes) {
    check(anyattn_plan_run(kept.plan.get(), &operands, &launch));
  } else {  // The program was compiled for fewer threads or another GPU, so the library finds its own workspace.
    check(anyattn_run(Device::open(place.name()).c(), problem.pass(), &problem.options(), &operands, &launch));
  }
}

ffi::ErrorCode code_of(anyattn_status status) {
  switch (status) {
    case ANYATTN_INVALID_ARGUMENT:
    case ANYATTN_UNSUPPORTED: return ffi::ErrorCode::kInvalidArgument;
    case ANYATTN_OUT_OF_MEMORY: return ffi::ErrorCode::kResourceExhausted;
    default: return ffi::ErrorCode::kInternal;
  }
}

ffi::Error attend(bool backward, std::string_view options, std::string_view names, ffi::RemainingArgs arguments,
                  ffi::RemainingRets results, void* stream, int32_t cuda_index) {
  try {
    Problem problem(backward, options);
    const auto result = [&](size_t index) { return *decoded(results.get<ffi::AnyBuffer>(index)); };
    for (size_t index = 0; index < arguments.size(); ++index) {
      add_next(problem, names, decoded(arguments.get<ffi::AnyBuffer>(index)));
    }
    for (size_t index = 0; index + 1 < results.size(); ++index) add_next(problem, names, result(index));
    run({cuda_index}, stream, problem, result(results.size() - 1));
    return ffi::Error::Success();
  } catch (const Error& error) {
    return {code_of(error.status()), error.what()};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

ffi::Error attend_on_host(bool backward, std::string_view options, std::string_view names, ffi::RemainingArgs arguments,
                          ffi::RemainingRets results) {
  return attend(backward, options, names, arguments, results, nullptr, Place::kHost);
}

auto common_parameters() {
  return ffi::Ffi::Bind()
      .Attr<bool>("backward")
      .Attr<std::string_view>("options")
      .Attr<std::string_view>("operands")
      .RemainingArgs()
      .RemainingRets();
}

XLA_FFI_DEFINE_HANDLER(kCpuHandler, attend_on_host, common_parameters());

// A run launches the same kernels whatever the operands hold, so XLA may capture it in a CUDA graph.
XLA_FFI_DEFINE_HANDLER(kCudaHandler, attend,
                       common_parameters().Ctx<ffi::PlatformStream<void*>>().Ctx<ffi::DeviceOrdinal>(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

void* cpu_handler() { return reinterpret_cast<void*>(kCpuHandler); }
void* cuda_handler() { return reinterpret_cast<void*>(kCudaHandler); }

}  // namespace anyattn::python::xla
