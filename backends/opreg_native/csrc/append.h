// kv_cache_append, for any size and stride. A task is one head of one row: of the query, the key and the value alike.
// Its lanes share the elements out. Inputs and outputs never overlap, so no task waits for another.
#pragma once

#include <cmath>

#include "arguments.h"
#include "bounds.h"

namespace opreg {

// Never fused with an addition, so that a rotation has the reference's bits.
OPREG_INLINE float product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// The cosines or the sines, in float32 or as Element.
template <class Element>
struct AngleTable {
  const void* data = nullptr;
  bool is_float = false;
  int64_t rows = 0, row_stride = 0, pair_stride = 0;

  static AngleTable of(Tensor table) {
    if (!table) return {};
    return {table.data<void>(), table->dtype.bits == 32, table.size(0), table.stride(0), table.stride(1)};
  }

  OPREG_INLINE float at(int64_t position, int pair) const {
    if (position < 0 || position >= rows) return NAN;
    const int64_t offset = position * row_stride + pair * pair_stride;
    return is_float ? static_cast<const float*>(data)[offset]
                    : static_cast<float>(static_cast<const Element*>(data)[offset]);
  }
};

template <class Element, class Stored>
struct Append {
  // A row of the queries or of the new keys.
  struct Row {
    int64_t outer, inner;  // as `Heads` counts it
    int64_t sequence, index;
    bool is_real;
  };

  Heads<Element> query, rotated, key, value;
  Heads<Stored> key_cache, value_cache;
  Bounds queries, keys;
  Indices lengths, table, rotary_lengths;
  AngleTable<Element> cos, sin;
  int key_size, value_size, pairs, heads;
  bool is_neox, queries_advance;
  int64_t *kv_lens, *own_blocks;
  uint8_t* mark;  // set when a write is lost; the host reads it

  explicit Append(const Arguments& arguments)
      : query(heads_of(arguments.query)),
        rotated(heads_of(arguments.rotated)),
        key(heads_of(arguments.key)),
        value(heads_of(arguments.value)),
        key_cache(Heads<Stored>::of_cache(arguments.key_cache, false)),
        value_cache(arguments.value_cache ? Heads<Stored>::of_cache(arguments.value_cache, false) : Heads<Stored>{}),
        queries{Indices::of(arguments.cu_seqlens_q), arguments.kv_lens.size(0), query.outers * query.inners,
                query.inners},
        keys{Indices::of(arguments.cu_seqlens_k), queries.sequences, key.outers * key.inners, key.inners},
        lengths(Indices::of(arguments.cache_seqlens)),
        table(Indices::of(arguments.block_table)),
        rotary_lengths(arguments.rotary_seqlens ? Indices::of(arguments.rotary_seqlens) : lengths),
        cos(AngleTable<Element>::of(arguments.rotary_cos)),
        sin(AngleTable<Element>::of(arguments.rotary_sin)),
        key_size(arguments.key.size(-1)),
        value_size(arguments.value ? arguments.value.size(-1) : 0),
        pairs(arguments.rotary_cos ? arguments.rotary_cos.size(1) : 0),
        heads(arguments.query ? query.count : key.count),
        is_neox(arguments.is_neox),
        queries_advance(arguments.queries_advance),
        kv_lens(arguments.kv_lens.data<int64_t>()),
        own_blocks(arguments.own_blocks.data<int64_t>()),
        mark(reinterpret_cast<uint8_t*>(arguments.mark)) {}

  OPREG_INLINE int64_t count_tasks() const { return (queries.rows > keys.rows ? queries.rows : keys.rows) * heads; }

  OPREG_INLINE void run_task(int64_t task, int lane, int lanes) const {
    const int64_t number = task / heads;
    const int head = task % heads;
    if (number < queries.rows) rotate_query(row_of(queries, number), head, lane, lanes);
    if (number < keys.rows && head < key.count) store(row_of(keys, number), head, lane, lanes);
  }

  OPREG_INLINE void finish_sequence(int64_t sequence) const {
    kv_lens[sequence] = wrapping_add(lengths[sequence], wrapping_subtract(keys[sequence + 1], keys[sequence]));
    if (own_blocks) own_blocks[sequence] = sequence;
    if (!keys.is_sound(sequence)) *mark = 1;
  }

 private:
  static Heads<Element> heads_of(Tensor rows) {
    return rows ? Heads<Element>::of_tokens(rows, rows.rank() - 2, rows.size(-1)) : Heads<Element>{};
  }

  OPREG_INLINE static Row row_of(const Bounds& bounds, int64_t number) {
    const int64_t sequence = bounds.sequence_of(number);
    const int64_t index = wrapping_subtract(number, bounds[sequence]);
    const bool is_real = sequence < bounds.sequences && index >= 0;
    return bounds.given.data ? Row{0, number, sequence, index, is_real}
                             : Row{sequence, index, sequence, index, is_real};
  }

  OPREG_INLINE void rotate_query(const Row& row, int head, int lane, int lanes) const {
    const int64_t position = row.is_real ? wrapping_add(rotary_lengths[row.sequence], row.index * queries_advance) : 0;
    move(query.at(row.outer, row.inner, head), query.element_stride, rotated.at(row.outer, row.inner, head), 1,
         key_size, row.is_real ? pairs : 0, position, lane, lanes);
  }

  OPREG_INLINE void store(const Row& row, int head, int lane, int lanes) const {
    if (!row.is_real) return;
    const int64_t position = wrapping_add(lengths[row.sequence], row.index);
    const int64_t column = position / key_cache.inners, place = position % key_cache.inners;
    int64_t block = key_cache.outers;
    if (position >= 0 && column < (table.data ? table.inners : 1)) {
      block = table.data ? table.read(table.offset(row.sequence, column)) : row.sequence;
    }
    if (block >= key_cache.outers) *mark = 1;
    if (block < 0 || block >= key_cache.outers) return;
    move(key.at(row.outer, row.inner, head), key.element_stride, key_cache.at(block, place, head),
         key_cache.element_stride, key_size, pairs, wrapping_add(rotary_lengths[row.sequence], row.index), lane, lanes);
    move(value.at(row.outer, row.inner, head), value.element_stride, value_cache.at(block, place, head),
         value_cache.element_stride, value_size, 0, 0, lane, lanes);
  }

  // Copies a head, and rotates its first `turned` pairs. float8 saturates.
  template <class To>
  OPREG_INLINE void move(const Element* from, int64_t from_stride, To* to, int64_t to_stride, int size, int turned,
                         int64_t position, int lane, int lanes) const {
    for (int pair = lane; pair < turned; pair += lanes) {
      const int first = is_neox ? pair : 2 * pair, second = first + (is_neox ? turned : 1);
      const float x = static_cast<float>(from[first * from_stride]), y = static_cast<float>(from[second * from_stride]);
      const float c = cos.at(position, pair), s = sin.at(position, pair);
      to[first * to_stride] = stored_as<To>(static_cast<Element>(product(x, c) - product(y, s)));
      to[second * to_stride] = stored_as<To>(static_cast<Element>(product(y, c) + product(x, s)));
    }
    for (int i = 2 * turned + lane; i < size; i += lanes) to[i * to_stride] = stored_as<To>(from[i * from_stride]);
  }

  template <class To>
  OPREG_INLINE static To stored_as(Element element) {
    if constexpr (sizeof(To) == sizeof(Element)) {
      return element;
    } else {
      return static_cast<To>(static_cast<float>(element));
    }
  }
};

}  // namespace opreg
