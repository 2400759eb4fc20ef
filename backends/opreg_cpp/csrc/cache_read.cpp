// kv_cache_read. A thread owns whole tokens. The core has checked the slots.

#include "cache_read.h"

#include <type_traits>

#include "packed.h"
#include "span.h"

namespace opreg {

using Stored = OPREG_CACHE_DTYPE;
using Element = OPREG_DTYPE;
using Part = CacheRead<Stored, Element>;

#ifdef OPREG_HEAD_SIZE  // only a packed cache's build has the sizes
template <class C, int kSize>
static void read_packed(const Stored* from, Header header, Element* to) {
  float elements[kSize];
  decode_row<C, kSize>(from, header, elements);
  unrotate_row<C, kSize>(elements);
  for (float& element : elements) element = saturated<Element>(element);
  narrow<kSize>(elements, to, 1);
}

static void read_row(const Part& part, bool is_value, const Stored* from, int row, int, Element* to) {
  const Header header = read_header(header_of(part.cache, from, row));
  if (is_value) return read_packed<OPREG_FORMAT::Values, OPREG_VALUE_SIZE>(from, header, to);
  read_packed<OPREG_FORMAT::Keys, OPREG_HEAD_SIZE>(from, header, to);
}
#else
static void read_row(const Part& part, bool, const Stored* from, int, int head, Element* to) {
  const int64_t stride = part.cache.element_stride;
  if (std::is_same_v<Stored, Element> && stride == 1) return void(std::memcpy(to, from, part.size * sizeof(Element)));
  const float scale = part.scale[head];
  for (int64_t first = 0; first < part.size; first += Span::kSize) {
    Span span = Span::of(from, stride, first, part.size);
    for (Floats& elements : span.registers) elements *= scale;
    span.store(to, 1, first, part.size);
  }
}
#endif

static void read_head(const Part& part, bool is_value, int64_t slot, int head, Element* to) {
  if (slot < 0) return void(std::memset(to, 0, part.size * sizeof(Element)));
  const int row = slot % part.cache.inners;
  read_row(part, is_value, part.cache.at(slot / part.cache.inners, row, head), row, head, to);
}

static void run(const Arguments& arguments) {
  const auto parts = Part::both_of<OPREG_FORMAT>(arguments);
  const Part &keys = parts[0], &values = parts[1];
  const Indices slots = Indices::of(arguments.slot_mapping);
  const int threads = threads_for(slots.inners * keys.cache.count * (keys.size + values.size), arguments.threads);

#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (int64_t token = 0; token < slots.inners; ++token) {
    for (const Part* part : {&keys, &values}) {
      for (int head = 0; head < keys.cache.count; ++head) {
        read_head(*part, part == &values, slots[token], head, part->row_of(token, head));
      }
    }
  }
}

}  // namespace opreg
