// The fragments of a packed cache. The MMAs multiply its codes, which are exact in float16. A token's step and offset
// are applied to its score and its weight, and not to its elements.
//
// A lane owns the same keys and values as in fragments.cuh, and octets of 8 channels too. But where codes are small,
// it takes several adjacent octets in one load.
#pragma once

#include <numeric>

#include "attention/decode/fragments.cuh"
#include "packed/codes.cuh"
#include "packed/rotation.cuh"

namespace opreg::decode {

// kCount rows of kSize channels, each of which kLanes lanes share.
template <class C, int kSize, int kLanes, int kCount>
struct CodeRows {
  static constexpr int kOctets = ceil_div(kSize, 8 * kLanes);  // of a lane
  static constexpr int kOctetWords = C::kBits / 4;
  static constexpr int kAdjacent = kSize % (8 * kLanes) ? 1 : std::gcd(kOctets, 4 / kOctetWords);  // octets
  static constexpr int kPerHalf = 16 / C::kBits;  // codes in half a word

  Vector<uint8, C::stored(8 * kAdjacent)> pieces[kCount][kOctets / kAdjacent];
  uint32_t header;  // of key `lane % 16`

  // In the row, of a lane's j-th. Past the row's end, an earlier one is read again.
  __device__ static int octet_of(int lane, int j) {
    const int octet = (j / kAdjacent * kLanes + lane) * kAdjacent + j % kAdjacent;
    return kSize % (8 * kLanes) && j == kOctets - 1 && lane >= kLanes / 2 ? octet - kLanes / 2 : octet;
  }

  // By a whole warp. This lane is `lane` of those that share its rows, the i-th of which is key `key_of(i)`.
  template <class T, class KeyOf>
  __device__ void load(const Heads<uint8>& cache, const Chunk<T>& chunk, int lane, KeyOf key_of, bool reads) {
    const uint8* rows[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) rows[i] = chunk.template codes<C::stored(kSize)>(cache, key_of(i));
    if (!reads) return;
    header = load_words<1, 4>(chunk.template own_header<C::stored(kSize)>(cache)).words[0];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int j = 0; j < kOctets; j += kAdjacent) {
        const uint8* from = rows[i] + C::stored(8) * octet_of(lane, j);
        pieces[i][j / kAdjacent] = load_words<kAdjacent * kOctetWords, C::kAlignment>(from);
      }
    }
  }

  __device__ uint32_t word(int row, int j, int i) const {
    return pieces[row][j / kAdjacent].words[j % kAdjacent * kOctetWords + i];
  }

  // Of the i-th key against which this lane has scores.
  __device__ Header header_of_key(int i) const {
    return {__shfl_sync(kAllLanes, header, threadIdx.x % 4 * 2 + i % 2 + i / 2 * 8)};
  }
};

template <class T>
struct KeyFragments<T, true> : CodeRows<typename T::Keys, T::kHeadSize, 4, 2> {
  using Base = CodeRows<typename T::Keys, T::kHeadSize, 4, 2>;

  __device__ void load(const Params<T>& p, const Chunk<T>& chunk, bool reads) {
    Base::load(p.key, chunk, threadIdx.x % 4, [](int i) { return threadIdx.x % 32 / 4 + 8 * i; }, reads);
  }

  // In its octet, pair w has the channel `channel_of(w)`, and the one that lies half a word later.
  __device__ static constexpr int channel_of(int w) {
    return w / Base::kPerHalf * 2 * Base::kPerHalf + w % Base::kPerHalf;
  }

  __device__ uint32_t pair(int row, int j, int w) const {
    return code_pair<typename T::Keys>(this->word(row, j, w / Base::kPerHalf), w % Base::kPerHalf);
  }
};

template <class T>
struct ValueFragments<T, true> : CodeRows<typename T::Values, T::kValueSize, 8, 4> {
  using Base = CodeRows<typename T::Values, T::kValueSize, 8, 4>;
  static constexpr int kParts = Base::kOctets;

  __device__ void load(const Params<T>& p, const Chunk<T>& chunk, bool reads) {
    Base::load(
        p.value, chunk, threadIdx.x % 32 / 4, [](int i) { return threadIdx.x % 4 * 2 + i % 2 + i / 2 * 8; }, reads);
  }

  __device__ uint32_t across(int row, int j, int channel) const {
    const int half = channel / Base::kPerHalf;
    const uint32_t both =
        __byte_perm(this->word(row, j, half / 2), this->word(row + 1, j, half / 2), half % 2 ? 0x7632 : 0x5410);
    return code_pair<typename T::Values>(both, channel % Base::kPerHalf);
  }
};

// A query is rotated like the keys, and a power of two brings its largest element between 1 and 2, to suit float16.
template <class T, int kRows>
struct QueryFragments<T, kRows, true> {
  using Keys = KeyFragments<T>;
  static constexpr int kLanes = next_power_of_two(T::kHeadSize / 8);  // of a row
  static constexpr int kTasks = kRows * kLanes;

  Vector<float16, 8> vectors[kRows / 8][T::kHeadSize / 32][32];
  float powers[kRows];
  float sums[kRows];  // of its elements, which is what a key's offset multiplies

  // By whole warps, for each task. `query_of(row)` points to a query.
  template <class QueryOf>
  __device__ void stage(unsigned task, QueryOf query_of) {
    const int row = task / kLanes, octet = task % kLanes;
    const bool exists = octet < T::kHeadSize / 8;
    using Octet = Vector<typename T::Query, 8>;
    const Octet loaded = exists ? Octet::load(query_of(row) + 8 * octet) : Octet{};
    float x[8], largest = 0, sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = loaded[i];
    rotate_row<typename T::Keys, T::kHeadSize>(x, 8 * octet);
#pragma unroll
    for (float element : x) largest = fmaxf(largest, fabsf(element));
    const uint32_t exponent = min(max(__float_as_uint(max_over<kLanes>(largest)) >> 23, 1u), 253u);
    const float factor = __uint_as_float((254 - exponent) << 23);
    Vector<float16, 8> pairs;
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      pairs.words[w] = pack<float16>(x[Keys::channel_of(w)] * factor, x[Keys::channel_of(w) + Keys::kPerHalf] * factor);
      sum += pairs[2 * w] + pairs[2 * w + 1];
    }
    sum = sum_over<kLanes>(sum);
    const int piece = octet / Keys::kAdjacent;
    if (exists)
      vectors[row / 8][piece / 4 * Keys::kAdjacent + octet % Keys::kAdjacent][row % 8 * 4 + piece % 4] = pairs;
    if (octet == 0) powers[row] = __uint_as_float(exponent << 23), sums[row] = sum;
  }
};

}  // namespace opreg::decode
