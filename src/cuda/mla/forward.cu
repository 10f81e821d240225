#include "cuda/instance.cuh"
#include "cuda/mla/forward.cuh"

namespace anyattn::cuda::mla {
namespace {

using T = ANYATTN_ELEMENT;

struct Config {
  int dim;
};

constexpr Config kTable[] = {{.dim = 576}};

}  // namespace

template <>
std::vector<Method> methods<T>() {
  return instantiate<kTable, Method>([&]<Config kRow>() { return Method{instance_of<Forward<T, kRow.dim>>()}; });
}

}  // namespace anyattn::cuda::mla
