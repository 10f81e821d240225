// wgmma is a warpgroup's asynchronous GEMM. It computes sum (64 x N) = left (64 x 16) * right (16 x N), plus the old
// sum if `add` is set.
#pragma once

#include "cuda/ptx/math.cuh"

namespace anyattn::cuda::ptx {

// This must come between ordinary writes to a GEMM's registers and the GEMM.
ANYATTN_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

ANYATTN_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the latest kPending committed groups.
template <int kPending>
ANYATTN_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// An instruction names each of its N / 2 sums, so these spell out the list for each N and bind it.
// clang-format off
#define ANYATTN_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define ANYATTN_NAMES_32 ANYATTN_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define ANYATTN_NAMES_48 ANYATTN_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define ANYATTN_NAMES_64 ANYATTN_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define ANYATTN_NAMES_80 ANYATTN_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define ANYATTN_NAMES_96 ANYATTN_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define ANYATTN_NAMES_112 ANYATTN_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define ANYATTN_NAMES_128 ANYATTN_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define ANYATTN_NAMES_144 ANYATTN_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define ANYATTN_NAMES_160 ANYATTN_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define ANYATTN_NAMES_176 ANYATTN_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define ANYATTN_NAMES_192 ANYATTN_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define ANYATTN_NAMES_208 ANYATTN_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define ANYATTN_NAMES_224 ANYATTN_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define ANYATTN_NAMES_240 ANYATTN_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define ANYATTN_NAMES_256 ANYATTN_NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define ANYATTN_BIND_8(at) "+f"(sum[at][0]), "+f"(sum[at][1]), "+f"(sum[at][2]), "+f"(sum[at][3])
#define ANYATTN_BIND_16(at) ANYATTN_BIND_8(at), ANYATTN_BIND_8(at + 1)
#define ANYATTN_BIND_32(at) ANYATTN_BIND_16(at), ANYATTN_BIND_16(at + 2)
#define ANYATTN_BIND_64(at) ANYATTN_BIND_32(at), ANYATTN_BIND_32(at + 4)
#define ANYATTN_BIND_128(at) ANYATTN_BIND_64(at), ANYATTN_BIND_64(at + 8)
#define ANYATTN_BIND_256(at) ANYATTN_BIND_128(at), ANYATTN_BIND_128(at + 16)
#define ANYATTN_BIND_48(at) ANYATTN_BIND_32(at), ANYATTN_BIND_16(at + 4)
#define ANYATTN_BIND_80(at) ANYATTN_BIND_64(at), ANYATTN_BIND_16(at + 8)
#define ANYATTN_BIND_96(at) ANYATTN_BIND_64(at), ANYATTN_BIND_32(at + 8)
#define ANYATTN_BIND_160(at) ANYATTN_BIND_128(at), ANYATTN_BIND_32(at + 16)
#define ANYATTN_BIND_192(at) ANYATTN_BIND_128(at), ANYATTN_BIND_64(at + 16)

// a to g number the operands that follow the sums. An operand in shared memory is a descriptor; kDown says that its
// inner index runs down the tile.
#define ANYATTN_WGMMA_OF(T, type, N, a, b, c, d, e, f, g)                                                          \
  template <bool kLeftDown, bool kRightDown>                                                                       \
  ANYATTN_DEVICE void wgmma(T, float (&sum)[N / 8][4], uint64_t left, uint64_t right, bool add) {                  \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #c ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type  \
                 " {" ANYATTN_NAMES_##N "}, %" #a ", %" #b ", p, 1, 1, %" #d ", %" #e ";}"                         \
                 : ANYATTN_BIND_##N(0)                                                                             \
                 : "l"(left), "l"(right), "r"(int{add}), "n"(int{kLeftDown}), "n"(int{kRightDown}));               \
  }                                                                                                                \
  template <bool, bool kRightDown>                                                                                 \
  ANYATTN_DEVICE void wgmma(T, float (&sum)[N / 8][4], const uint32_t (&left)[4], uint64_t right, bool add) {      \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #f ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type  \
                 " {" ANYATTN_NAMES_##N "}, {%" #a ", %" #b ", %" #c ", %" #d "}, %" #e ", p, 1, 1, %" #g ";}"     \
                 : ANYATTN_BIND_##N(0)                                                                             \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(int{add}),              \
                   "n"(int{kRightDown}));                                                                          \
  }
#define ANYATTN_WGMMA(...) \
  ANYATTN_WGMMA_OF(F16, "f16.f16", __VA_ARGS__) ANYATTN_WGMMA_OF(BF16, "bf16.bf16", __VA_ARGS__)

ANYATTN_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
ANYATTN_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
ANYATTN_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
ANYATTN_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
ANYATTN_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
ANYATTN_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
ANYATTN_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
ANYATTN_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
ANYATTN_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
ANYATTN_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

// In e4m3 the inner index has 32 elements, and must run along the rows.
#define ANYATTN_WGMMA_E4M3(N, a, b, c, d, e, f)                                                                    \
  template <bool, bool>                                                                                            \
  ANYATTN_DEVICE void wgmma(E4M3, float (&sum)[N / 8][4], uint64_t left, uint64_t right, bool add) {               \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #c ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3"   \
                 ".e4m3 {" ANYATTN_NAMES_##N "}, %" #a ", %" #b ", p, 1, 1;}"                                      \
                 : ANYATTN_BIND_##N(0)                                                                             \
                 : "l"(left), "l"(right), "r"(int{add}));                                                          \
  }                                                                                                                \
  template <bool, bool>                                                                                            \
  ANYATTN_DEVICE void wgmma(E4M3, float (&sum)[N / 8][4], const uint32_t (&left)[4], uint64_t right, bool add) {   \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #f ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3"   \
                 ".e4m3 {" ANYATTN_NAMES_##N "}, {%" #a ", %" #b ", %" #c ", %" #d "}, %" #e ", p, 1, 1;}"         \
                 : ANYATTN_BIND_##N(0)                                                                             \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(int{add}));             \
  }

ANYATTN_WGMMA_E4M3(64, 32, 33, 34, 35, 36, 37)
ANYATTN_WGMMA_E4M3(128, 64, 65, 66, 67, 68, 69)
// clang-format on

}  // namespace anyattn::cuda::ptx
