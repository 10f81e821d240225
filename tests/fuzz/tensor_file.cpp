// This libFuzzer target covers all that `anyattn run` does with a file's bytes. scripts/fuzz.py builds and runs it.
#include <cstdlib>
#include <functional>

#include "cli/failure.hpp"
#include "cli/files/formats.hpp"
#include "cli/run/decode.hpp"
#include "cli/run/names.hpp"

namespace anyattn::cli {
namespace {

// A Refusal is the one way to fail, and it must be safe to print.
void attempt(const std::function<void()>& work) {
  try {
    work();
  } catch (const Refusal& refusal) {
    if (printable(refusal.what()) != refusal.what()) std::abort();
  }
}

void decode(const StoredTensor& tensor) {
  size_t count = 1;
  for (const int64_t extent : tensor.shape) count *= extent;
  if (count != tensor.count()) std::abort();
  attempt([&] { decode_integers(tensor); });
  attempt([&] { decode_booleans(tensor); });
  attempt([&] { decode_floats(tensor, float_dtype(tensor.element), Overflow::saturate); });
  attempt([&] { decode_floats(tensor, DType::f16, Overflow::refuse); });
}

void decode_all(const Archive& archive) {
  for (const auto& member : archive) {
    parse_name(member.first);
    attempt([&] { decode(member.second()); });
  }
}

void read(std::string_view file) {
  attempt([&] { decode(parse_npy(file)); });
  if (is_npz(file)) attempt([&] { decode_all(parse_npz(file)); });
  if (is_safetensors(file)) attempt([&] { decode_all(parse_safetensors(file)); });
}

}  // namespace
}  // namespace anyattn::cli

// NOLINTNEXTLINE(readability-identifier-naming, misc-use-internal-linkage): This is libFuzzer's entry point.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t size) {
  anyattn::cli::read({reinterpret_cast<const char*>(bytes), size});
  return 0;
}
