// These wrap Ampere's cp.async, ldmatrix and mma.sync, and stand in for the forms that Turing lacks.
#pragma once

#include "cuda/ptx/math.cuh"

namespace anyattn::cuda::ptx {

ANYATTN_DEVICE void store_shared(uint32_t to, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(word));
}

#if __CUDA_ARCH__ != 750

// Copies 16 bytes, or writes zeros without reading `from`.
ANYATTN_DEVICE void cp_async(uint32_t to, const void* from, bool in_bounds) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(in_bounds ? 16 : 0)
               : "memory");
}

// Fills 16 bytes: the first `bytes` of them from `from`, and the rest with zeros.
ANYATTN_DEVICE void cp_async_part(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// Fills 4 bytes: the first `bytes` of them from `from`, and the rest with zeros.
ANYATTN_DEVICE void cp_async_word(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// Copies 4, 8 or 16 bytes, of which only 16 can go past the L1 cache. The L2 cache fetches the aligned kPrefetch bytes
// around them, if that is 128 or 256.
template <int kBytes, bool kThroughL1, int kPrefetch>
ANYATTN_DEVICE void cp_async_whole(uint32_t to, const void* from) {
#define ANYATTN_CP_ASYNC(prefetch)                                                                         \
  if constexpr (kThroughL1 || kBytes < 16) {                                                               \
    asm volatile("cp.async.ca.shared.global" prefetch " [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(kBytes) \
                 : "memory");                                                                              \
  } else {                                                                                                 \
    asm volatile("cp.async.cg.shared.global" prefetch " [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory"); \
  }
  if constexpr (kPrefetch == 256) {
    ANYATTN_CP_ASYNC(".L2::256B")
  } else if constexpr (kPrefetch == 128) {
    ANYATTN_CP_ASYNC(".L2::128B")
  } else {
    ANYATTN_CP_ASYNC("")
  }
#undef ANYATTN_CP_ASYNC
}

ANYATTN_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
ANYATTN_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

ANYATTN_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#else

// Turing copies through registers, so a copy has landed once it is issued.
template <class Word>
ANYATTN_DEVICE Word& shared_at(uint32_t address) {
  return *static_cast<Word*>(__cvta_shared_to_generic(address));
}

ANYATTN_DEVICE void cp_async(uint32_t to, const void* from, bool in_bounds) {
  shared_at<uint4>(to) = in_bounds ? __ldg(static_cast<const uint4*>(from)) : uint4{};
}

// `bytes` is even.
ANYATTN_DEVICE void cp_async_word(uint32_t to, const void* from, int bytes) {
  shared_at<uint32_t>(to) = bytes >= 4  ? __ldg(static_cast<const uint32_t*>(from))
                            : bytes > 0 ? __ldg(static_cast<const uint16_t*>(from))
                                        : 0;
}

ANYATTN_DEVICE void cp_async_part(uint32_t to, const void* from, int bytes) {
  cp_async(to, from, bytes == 16);
#pragma unroll 1
  for (int byte = 0; byte < bytes % 16; ++byte)
    shared_at<uint8_t>(to + byte) = __ldg(static_cast<const uint8_t*>(from) + byte);
}

template <int kBytes, bool kThroughL1, int kPrefetch>
ANYATTN_DEVICE void cp_async_whole(uint32_t to, const void* from) {
  using Word = std::conditional_t<kBytes == 16, uint4, std::conditional_t<kBytes == 8, uint2, uint32_t> >;
  shared_at<Word>(to) = __ldg(static_cast<const Word*>(from));
}

ANYATTN_DEVICE void cp_async_commit() {}

// ldmatrix is no memory access to the compiler, so these keep the stores before it.
template <int kPending>
ANYATTN_DEVICE void cp_async_wait() {
  asm volatile("" ::: "memory");
}

ANYATTN_DEVICE void cp_async_wait_all() { cp_async_wait<0>(); }

#endif

ANYATTN_DEVICE void add_to_global(float* sum, float value, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p red.global.add.f32 [%0], %1;}" ::"l"(sum), "f"(value),
               "r"(int{wanted}));
}

// Loads four matrices of 8 rows by 16 bytes. Lanes 8n to 8n + 7 give the addresses of matrix n's rows.
ANYATTN_DEVICE void ldmatrix(uint32_t (&to)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address));
}

ANYATTN_DEVICE void ldmatrix_transposed(uint32_t (&to)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address));
}

// Transposes an 8 x 8 matrix of 16-bit elements, of which each lane holds a pair.
ANYATTN_DEVICE uint32_t movmatrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Computes c (16 x 8) += a (16 x 32 bytes) * b (32 bytes x 8). For F32 the tensor cores read only the upper 19 bits of
// each element. Turing has only f16.
template <class T>
ANYATTN_DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ == 750
  if constexpr (!kIsF16<T>) __trap();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half == 0 ? b0 : b1));
  }
#else
#define ANYATTN_MMA(shape, type)                                   \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsF32<T>) {
    ANYATTN_MMA("m16n8k8", "tf32");
  } else if constexpr (kIsF16<T>) {
    ANYATTN_MMA("m16n8k16", "f16");
  } else {
    ANYATTN_MMA("m16n8k16", "bf16");
  }
#undef ANYATTN_MMA
#endif
}

}  // namespace anyattn::cuda::ptx
