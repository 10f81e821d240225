// This file has what all programs on Vulkan's cooperative matrices share: their accesses to shared memory.
#pragma once

using namespace linalg;

static const CoopMatMatrixLayout kRowMajor = CoopMatMatrixLayout.RowMajor;
static const CoopMatMatrixLayout kColumnMajor = CoopMatMatrixLayout.ColumnMajor;
static const uint kGroupScope = uint(MemoryScope.Workgroup);

// These matrices need the Vulkan memory model, under which a barrier orders only the accesses that are marked as shared
// between threads. Slang marks none, so every access to shared memory is written out here.
[ForceInline] uint4 load_chunk(int at) {
  return spirv_asm { result:$$uint4 = OpLoad &smem[at] MakePointerVisible|NonPrivatePointer $kGroupScope };
}

[ForceInline] void store_chunk(int at, uint4 words) {
  spirv_asm { OpStore &smem[at] $words MakePointerAvailable|NonPrivatePointer $kGroupScope };
}

// Each thread whose `number` is below `count` stores one word, in order from chunk `at`. Whole subgroups call this, and
// number their lanes in order.
[ForceInline] void store_words(int at, int count, uint word, int number) {
  if (number >= count) return;
  const int chunk = at + number / 4;
  const int place = number % 4;
  spirv_asm { OpStore &smem[chunk][place] $word MakePointerAvailable|NonPrivatePointer $kGroupScope };
}

// `at` and `pitch` count chunks of shared memory.
[ForceInline] Matrix load_matrix<Matrix, let layout : CoopMatMatrixLayout>(int at, uint pitch) {
  return spirv_asm {
    result:$$Matrix = OpCooperativeMatrixLoadKHR &smem[at] $(int(layout)) $pitch
        Aligned|MakePointerVisible|NonPrivatePointer !16 $kGroupScope
  };
}
