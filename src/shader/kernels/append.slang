// This kernel puts fresh rows in the slots of a cache, with one thread for each fresh element.
#include "shader/kernels/slots.slang"

[numthreads(THREADS, 1, 1)]
void main(uint thread: SV_DispatchThreadID) {
  const Index at = place_of(thread);
  const int slot = slot_of(at);
  if (slot < 0) return;
  const View from = params.views[BIND_SOURCE];
  const View to = params.views[BIND_RESULT];
  const uint bits = load_bits(fresh, from.format, offset_of(from, at.batch, at.head, at.row, at.column));
  store_bits(cache, to.format, cache_offset(slot, at.head, at.column), converted(bits, from.format, to.format));
}
