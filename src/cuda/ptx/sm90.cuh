// These wrap Hopper's barriers, its Tensor Memory Accelerator (TMA) and its register reallocation.
#pragma once

#include "cuda/ptx/math.cuh"

namespace anyattn::cuda::ptx {

// Returns true in one lane of the warp.
ANYATTN_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

// Loads from shared memory in lane 0, and gives the other lanes anything. Words that travel with a pipeline's stage are
// read only by the lane that will release it, and a branch would hide from the compiler that the warp stays together.
template <class Words>
ANYATTN_DEVICE Words load_in_first_lane(const void* from) {
  Words words;
#define ANYATTN_IN_FIRST_LANE "{.reg .pred p; .reg .b32 lane; mov.b32 lane, %%laneid; setp.eq.u32 p, lane, 0; @p "
  if constexpr (std::is_same_v<Words, int4>) {
    asm volatile(ANYATTN_IN_FIRST_LANE "ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];}"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(shared_address(from))
                 : "memory");
  } else {
    asm volatile(ANYATTN_IN_FIRST_LANE "ld.shared.v2.b32 {%0, %1}, [%2];}"
                 : "=r"(words.x), "=r"(words.y)
                 : "r"(shared_address(from))
                 : "memory");
  }
#undef ANYATTN_IN_FIRST_LANE
  return words;
}

// This is an mbarrier in shared memory. A phase ends when `count` arrivals and every expected byte have come.
struct Barrier {
  uint64_t state;

  ANYATTN_DEVICE uint32_t address() const { return shared_address(this); }

  ANYATTN_DEVICE void init(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(count) : "memory");
  }

  ANYATTN_DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  // Arrives once for the whole warp. A branch around arrive() would hide from the compiler that the warp stays
  // together.
  ANYATTN_DEVICE void arrive_as_warp() {
    asm volatile(
        "{.reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(address())
        : "memory");
  }

  ANYATTN_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  ANYATTN_DEVICE void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Keeps the phase from ending until this thread's cp.async copies so far have landed. It counts as no arrival.
  ANYATTN_DEVICE void expect_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Waits for the end of the latest phase with this parity. A fresh barrier counts as just having ended parity 1.
  ANYATTN_DEVICE void wait(uint32_t parity) const {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
};

// Makes this thread's earlier writes to shared memory visible to the tensor cores and to TMA.
ANYATTN_DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

ANYATTN_DEVICE void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

ANYATTN_DEVICE void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

ANYATTN_DEVICE void prefetch_tensor_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

ANYATTN_DEVICE void tma_load(uint32_t to, const void* map, const int (&at)[4], Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
      "[%6];" ::"r"(to),
      "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(landed.address())
      : "memory");
}

ANYATTN_DEVICE void tma_load(uint32_t to, const void* map, const int (&at)[5], Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5, %6}], "
      "[%7];" ::"r"(to),
      "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(landed.address())
      : "memory");
}

ANYATTN_DEVICE void tma_prefetch(const void* map, const int (&at)[5]) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(map), "r"(at[0]),
               "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
}

ANYATTN_DEVICE void tma_prefetch(const void* map, const int (&at)[4]) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map), "r"(at[0]), "r"(at[1]),
               "r"(at[2]), "r"(at[3]));
}

ANYATTN_DEVICE void tma_load_bytes(uint32_t to, const void* from, int bytes, Barrier& landed) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(landed.address())
               : "memory");
}

// Begins to add floats in shared memory to global memory, atomically, as one bulk operation, which is empty unless
// `wanted`. The whole warp calls this, and always the same lane acts.
ANYATTN_DEVICE void tma_reduce_add(float* to, uint32_t from, int bytes, bool wanted) {
  asm volatile(
      "{.reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.and.b32 p, %3, 0, p;"
      "@p cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2; cp.async.bulk.commit_group;}" ::
          "l"(to),
      "r"(from), "r"(bytes), "r"(int{wanted})
      : "memory");
}

// Waits until this thread's bulk operations have read their shared memory.
ANYATTN_DEVICE void tma_wait_for_reads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Waits until this thread's bulk operations have written global memory too.
ANYATTN_DEVICE void tma_wait_for_writes() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// The whole warp calls these two, which do nothing unless `wanted`. They let one block wait for another. A finished
// bulk operation may still be on its way to memory, so a relaxed flag would let two blocks' sums swap places.
ANYATTN_DEVICE void set_flag(int* flag, int value, bool wanted) {
  asm volatile(
      "{.reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.and.b32 p, %2, 0, p;"
      "fence.proxy.async.global; @p st.release.gpu.global.b32 [%0], %1;}" ::"l"(flag),
      "r"(value), "r"(int{wanted})
      : "memory");
}

ANYATTN_DEVICE void wait_for_flag(const int* flag, int value, bool wanted) {
  asm volatile(
      "{.reg .pred p; .reg .b32 seen; setp.ne.b32 p, %2, 0; again: @p ld.acquire.gpu.global.b32 seen, [%0];"
      "setp.ne.and.b32 p, seen, %1, p; vote.sync.any.pred p, p, 0xffffffff; @p bra.uni again;}" ::"l"(flag),
      "r"(value), "r"(int{wanted})
      : "memory");
}

// Ends a basic block with a loop that never repeats. Within one block, ptxas hoists the wait for a GEMM above the
// arithmetic that was meant to overlap it.
ANYATTN_DEVICE void end_basic_block(int never_negative) {
  asm volatile(
      "{.reg .pred p; again: setp.lt.s32 p, %0, 0; @p nanosleep.u32 0; @p bra.uni again;}" ::"r"(never_negative)
      : "memory");
}

// Stores four matrices in the layout in which ldmatrix loads them.
ANYATTN_DEVICE void stmatrix(uint32_t row_address, const uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address), "r"(from[0]),
               "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

template <int kRegisters>
ANYATTN_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
ANYATTN_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Rounds four values to e4m3.
ANYATTN_DEVICE uint32_t pack_e4m3(float first, float second, float third, float fourth) {
  uint32_t word;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "mov.b32 %0, {low, high};}"
      : "=r"(word)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return word;
}

// Rounds two values to a pair of bf16 numbers, and leaves in them what that has missed.
ANYATTN_DEVICE uint32_t take_plane(float& low, float& high) {
  const uint32_t pair = pack<BF16>(low, high);
  const float2 taken = unpack<BF16>(pair);
  low -= taken.x;
  high -= taken.y;
  return pair;
}

}  // namespace anyattn::cuda::ptx
