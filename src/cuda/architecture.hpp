// An architecture is the compute capability that code is compiled for, with 8.6 written as 86. These are its limits.
#pragma once

namespace anyattn::cuda {

inline constexpr int kTuring = 75, kAmpere = 80, kOrin = 87, kHopper = 90;

struct Limits {
  int shared_bytes;  // One block can have at most this many.
  int blocks;        // A multiprocessor holds at most this many blocks.
  int threads;       // It holds at most this many threads.
};

constexpr Limits limits_of(int architecture) {
  switch (architecture) {
    case kTuring: return {64 * 1024, 16, 1024};
    case kAmpere: return {163 * 1024, 32, 2048};
    case kOrin: return {163 * 1024, 16, 1536};
    case kHopper:
    case 100:
    case 103: return {227 * 1024, 32, 2048};
    default: return {99 * 1024, 16, 1536};  // All consumer cards since Ampere have at least these.
  }
}

}  // namespace anyattn::cuda
