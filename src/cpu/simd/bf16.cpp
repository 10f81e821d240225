// These tables multiply in bf16, on AMX or with AVX-512's dot products. Their other routines are those of AVX-512, with
// its bf16 conversions.
#include "cpu/architecture.hpp"

#ifdef ANYATTN_AVX512
#define HWY_BASELINE_TARGETS HWY_AVX3_ZEN4
// Highway leaves this off under clang-cl, though version 19 compiles it.
#define HWY_AVX3_ENABLE_AVX512BF16 1

#include "cpu/simd/amx_gemm.hpp"
#include "cpu/simd/dot_gemm.hpp"
#include "cpu/simd/table.hpp"
#include "cpu/targets.hpp"

namespace anyattn::cpu::HWY_NAMESPACE {
namespace {

// The caller adds a GEMM for these panels.
template <class Element, int kPlanes>
constexpr Routines with_bf16_panels(int decode_rows) {
  Routines routines = kRoutines;
  routines.online_softmax_and_pack = online_softmax_into_tiles<kPlanes>;
  routines.gemm = {.key_step = kTileDepth,
                   .forward_rows = 2 * kTileOuter,
                   .backward_rows = 6 * kTileOuter,
                   .edge_rows = 2 * kTileOuter,
                   .decode_rows = decode_rows,
                   .packs_a = true,
                   .pack_a = pack_a<kPlanes>,
                   .pack_b = pack_b<kPlanes>,
                   .pack_kv = pack_16_bit_kv<Element, kPlanes>,
                   .multiply = nullptr,
                   .begin = do_nothing,
                   .end = do_nothing};
  return routines;
}

template <class Element, int kPlanes>
constexpr Routines on_amx(int decode_rows) {
  Routines routines = with_bf16_panels<Element, kPlanes>(decode_rows);
  routines.gemm.multiply = multiply_tiles<kPlanes>;
  routines.gemm.begin = configure_tiles;
  routines.gemm.end = release_tiles;
  return routines;
}

constexpr Routines by_dot_products() {
  Routines routines = with_bf16_panels<hwy::bfloat16_t, 1>(16);
  routines.gemm.multiply = multiply_by_dots;
  return routines;
}

}  // namespace
}  // namespace anyattn::cpu::HWY_NAMESPACE

namespace anyattn::cpu {

constinit const Routines kAmxRoutines = HWY_NAMESPACE::on_amx<hwy::bfloat16_t, 1>(8);
constinit const Routines kAmxF16Routines = HWY_NAMESPACE::on_amx<hwy::float16_t, 2>(16);
constinit const Routines kAvx512Bf16Routines = HWY_NAMESPACE::by_dot_products();

}  // namespace anyattn::cpu
#endif
