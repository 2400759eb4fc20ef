// kv_cache_read. A thread owns whole tokens. The core has checked the slots.

#include "cache_read.h"

#include <type_traits>

#include "span.h"

namespace opreg {

using Stored = OPREG_CACHE_DTYPE;
using Element = OPREG_DTYPE;
using Part = CacheRead<Stored, Element>;

static void read_head(const Part& part, int64_t slot, int head, Element* to) {
  if (slot < 0) return void(std::memset(to, 0, part.size * sizeof(Element)));
  const Stored* from = part.cache.at(slot / part.cache.inners, slot % part.cache.inners, head);
  const int64_t stride = part.cache.element_stride;
  if (std::is_same_v<Stored, Element> && stride == 1) return void(std::memcpy(to, from, part.size * sizeof(Element)));
  const float scale = part.scale[head];
  for (int64_t first = 0; first < part.size; first += Span::kSize) {
    Span span = Span::of(from, stride, first, part.size);
    for (Floats& elements : span.registers) elements *= scale;
    span.store(to, 1, first, part.size);
  }
}

static void run(const Arguments& arguments) {
  const Part keys = Part::of(arguments.key_cache, arguments.heads_first, arguments.k_scale, arguments.key);
  const Part values = Part::of(arguments.value_cache, arguments.heads_first, arguments.v_scale, arguments.value);
  const Indices slots = Indices::of(arguments.slot_mapping);
  const int threads = threads_for(slots.inners * keys.cache.count * (keys.size + values.size), arguments.threads);

#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (int64_t token = 0; token < slots.inners; ++token) {
    for (const Part* part : {&keys, &values}) {
      for (int head = 0; head < keys.cache.count; ++head) {
        read_head(*part, slots[token], head, part->row_of(token, head));
      }
    }
  }
}

}  // namespace opreg
