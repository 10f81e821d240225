// This kernel copies between any two layouts and formats, with one thread for each element of the result.
#include "shader/kernels/memory.slang"

INPUT(BIND_SOURCE, uint, source);
OUTPUT(BIND_RESULT, Atomic<uint>, result);

[numthreads(THREADS, 1, 1)]
void main(uint thread: SV_DispatchThreadID) {
  const Index at = place_of(thread);
  if (is_past_the_box(at)) return;
  const View from = params.views[BIND_SOURCE];
  const View to = params.views[BIND_RESULT];
  uint bits = bits_of(params.fill, to.format);
  if (at.column < from.columns) {
    const uint offset = offset_of(from, at.batch, at.head, at.row, at.column);
    bits = converted(load_bits(source, from.format, offset), from.format, to.format);
  }
  store_bits(result, to.format, offset_of(to, at.batch, at.head, at.row, at.column), bits);
}
