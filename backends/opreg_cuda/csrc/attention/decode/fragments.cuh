// A warp reads a chunk of keys and values straight into the fragments that its MMAs take.
//
// A sum may run over its terms in any order, so each lane takes the 8 adjacent elements that one load brings,
// and the query is read in the same order. Lane 4g + t holds keys g and g + 8 from element 32j + 8t, and
// values 2t, 2t + 1, 2t + 8 and 2t + 9 from element 64j + 8g. packed_fragments.cuh has those of a packed cache.
#pragma once

#include "attention/decode/chunks.cuh"

namespace opreg::decode {

// A tile's queries in shared memory, by eights of rows, in the order in which a warp reads them.
template <class T, int kRows, bool kPacked = T::kPacked>
struct QueryFragments {
  static_assert(kRows == 8 || kRows == 16);
  static constexpr int kTasks = kRows * T::kHeadSize / 8;
  Vector<typename T::Element, 8> vectors[kRows / 8][T::kHeadSize / 32][32];

  // For each task. `query_of(row)` points to a query.
  template <class QueryOf>
  __device__ void stage(unsigned task, QueryOf query_of) {
    const int lane = task % 32;
    const int j = task / 32 % (T::kHeadSize / 32);
    const int e = task / T::kHeadSize;
    const auto piece = Vector<typename T::Query, 8>::load(query_of(8 * e + lane / 4) + 32 * j + 8 * (lane % 4));
    vectors[e][j][lane] = to_16_bits<typename T::Element>(piece);
  }
};

// What fragments work out once for a segment.
template <class T>
struct PlainSource {
  const Params<T>& p;

  __device__ PlainSource(const Params<T>& p, int) : p(p) {}
};

template <class T, bool kPacked = T::kPacked>
struct KeyFragments {
  static_assert(T::kHeadSize % 32 == 0);
  Vector<typename T::Stored, 8> vectors[2][T::kHeadSize / 32];

  using Source = PlainSource<T>;

  // By a whole warp. Only the loads depend on `reads`: with a shuffle beside them, ptxas would wait for each at once.
  __device__ void load(const Source& source, const Chunk<T>& chunk, bool reads) {
    const typename T::Stored* rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) rows[i] = chunk.row(source.p.key, threadIdx.x % 32 / 4 + 8 * i) + threadIdx.x % 4 * 8;
    if (!reads) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int j = 0; j < T::kHeadSize / 32; ++j) vectors[i][j] = load_streaming<T::kHeadSize>(rows[i] + 32 * j);
    }
  }

  // Pair w of a row's j-th 8 channels.
  __device__ uint32_t pair(int row, int j, int w) const { return pair_of<typename T::Element>(vectors[row][j], w); }
};

template <class T, bool kPacked = T::kPacked>
struct ValueFragments {
  static_assert(T::kValueSize % 32 == 0);
  static constexpr int kParts = ceil_div(T::kValueSize, 64);  // where the last has 32 elements, it is read twice over
  Vector<typename T::Stored, 8> vectors[4][kParts];

  using Source = PlainSource<T>;

  __device__ void load(const Source& source, const Chunk<T>& chunk, bool reads) {
    const typename T::Stored* rows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      rows[i] = chunk.row(source.p.value, threadIdx.x % 4 * 2 + i % 2 + i / 2 * 8) + threadIdx.x % 32 / 4 * 8;
    if (!reads) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < kParts; ++j) {
        vectors[i][j] = load_streaming<T::kValueSize>(rows[i] + 64 * j -
                                                      (64 * j + 32 == T::kValueSize ? threadIdx.x % 32 / 16 * 32 : 0));
      }
    }
  }

  // Which 8 channels are the j-th of lane 4g + t.
  __device__ static int octet_of(int g, int j) { return 8 * j + g; }

  // One of those channels, of `row` and the next.
  __device__ uint32_t across(int row, int j, int channel) const {
    return __byte_perm(pair_of<typename T::Element>(vectors[row][j], channel / 2),
                       pair_of<typename T::Element>(vectors[row + 1][j], channel / 2), channel % 2 ? 0x7632 : 0x5410);
  }
};

}  // namespace opreg::decode
