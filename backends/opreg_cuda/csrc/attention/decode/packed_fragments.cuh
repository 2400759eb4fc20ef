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

// A lane's part of a chunk's keys or values.
template <class T, bool kIsValue>
struct CodeRows {
  using C = std::conditional_t<kIsValue, typename T::Values, typename T::Keys>;
  static constexpr int kSize = kIsValue ? T::kValueSize : T::kHeadSize;
  static constexpr int kLanes = kIsValue ? 8 : 4;              // that share a row
  static constexpr int kCount = kLanes / 2;                    // of rows
  static constexpr int kOctets = ceil_div(kSize, 8 * kLanes);  // of each
  static constexpr int kOctetWords = C::kBits / 4;
  static constexpr int kAdjacent = kSize % (8 * kLanes) ? 1 : std::gcd(kOctets, 4 / kOctetWords);  // octets
  static constexpr int kPerHalf = 16 / C::kBits;  // codes in half a word
  static constexpr int kRowBytes = C::stored(kSize);

  Vector<uint8, C::stored(8 * kAdjacent)> pieces[kCount][kOctets / kAdjacent];
  uint32_t header;  // of key `lane % 16`

  __device__ static int own_share() { return kIsValue ? threadIdx.x % 32 / 4 : threadIdx.x % 4; }
  __device__ static int first_key() { return kIsValue ? threadIdx.x % 4 * 2 : threadIdx.x % 32 / 4; }
  __device__ static constexpr int later_key(int i) { return kIsValue ? i % 2 + i / 2 * 8 : 8 * i; }

  // In the row, of a share's j-th. Past the row's end, an earlier one is read again.
  __device__ static int octet_of(int share, int j) {
    const int octet = (j / kAdjacent * kLanes + share) * kAdjacent + j % kAdjacent;
    return kSize % (8 * kLanes) && j == kOctets - 1 && share >= kLanes / 2 ? octet - kLanes / 2 : octet;
  }

  // This lane's addresses in block 0. From these, each chunk's take two instructions.
  struct Source {
    const uint8 *codes, *headers;
    uint32_t block_stride;

    __device__ Source(const Params<T>& p, int kv_head) {
      const Heads<uint8>& cache = kIsValue ? p.value : p.key;
      const uint8* head = cache.at(0, 0, kv_head);
      codes = computed_now(head + (T::kHasSmallBlocks ? 0 : first_key() * kRowBytes) +
                           C::stored(8) * octet_of(own_share(), 0));
      headers = computed_now(head + cache.inners * kRowBytes +
                             (T::kHasSmallBlocks ? 0 : threadIdx.x % kChunkKeys * kHeaderBytes));
      block_stride = cache.outer_stride;
    }

    __device__ const uint8* at(const uint8* first, Place place, uint32_t row_bytes) const {
      return first + uint64_t{static_cast<uint32_t>(place.block)} * block_stride +
             uint64_t{static_cast<uint32_t>(place.row)} * row_bytes;
    }
  };

  // By a whole warp.
  __device__ void load(const Source& source, const Chunk<T>& chunk, bool reads) {
    const uint8* rows[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      rows[i] = source.at(source.codes, chunk.place_of(first_key() + later_key(i)), kRowBytes);
      if (!T::kHasSmallBlocks) rows[i] += later_key(i) * kRowBytes;
    }
    if (!reads) return;
    header = load_words<1, 4>(source.at(source.headers, chunk.own_place(), kHeaderBytes)).words[0];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int j = 0; j < kOctets; j += kAdjacent) {
        const int further = kSize % (8 * kLanes) ? octet_of(own_share(), j) - octet_of(own_share(), 0) : j * kLanes;
        pieces[i][j / kAdjacent] = load_words<kAdjacent * kOctetWords, C::kAlignment>(rows[i] + C::stored(8) * further);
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
struct KeyFragments<T, true> : CodeRows<T, false> {
  using Base = CodeRows<T, false>;

  // In its octet, pair w has the channel `channel_of(w)`, and the one that lies half a word later.
  __device__ static constexpr int channel_of(int w) {
    return w / Base::kPerHalf * 2 * Base::kPerHalf + w % Base::kPerHalf;
  }

  __device__ uint32_t pair(int row, int j, int w) const {
    return raw_code_pair<typename T::Keys>(this->word(row, j, w / Base::kPerHalf), w % Base::kPerHalf);
  }
};

template <class T>
struct ValueFragments<T, true> : CodeRows<T, true> {
  using Base = CodeRows<T, true>;
  static constexpr int kParts = Base::kOctets;

  // Not raw: the codes must be centred on 0, or a long sum would drown in its own rounding.
  __device__ uint32_t across(int row, int j, int channel) const {
    const int half = channel / Base::kPerHalf;
    const uint32_t both =
        __byte_perm(this->word(row, j, half / 2), this->word(row + 1, j, half / 2), half % 2 ? 0x7632 : 0x5410);
    return code_pair<typename T::Values>(both, channel % Base::kPerHalf);
  }
};

// A query is rotated like the keys, a power of two brings it to the top of float16's range, and each channel is divided
// by its gain.
template <class T, int kRows>
struct QueryFragments<T, kRows, true> {
  using Keys = KeyFragments<T>;
  static constexpr int kLanes = next_power_of_two(T::kHeadSize / 8);  // of a row
  static constexpr int kTasks = kRows * kLanes;

  Vector<float16, 8> vectors[kRows / 8][T::kHeadSize / 32][32];
  // Both allow for the 2^-24 of the raw codes.
  float powers[kRows];  // by which a product is too small
  float sums[kRows];    // of the elements, which is what a key's offset multiplies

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
    const uint32_t exponent = min(max(__float_as_uint(max_over<kLanes>(largest)) >> 23, 15u), 244u) - 14;
    const float factor = __uint_as_float((254 - exponent) << 23);
    Vector<float16, 8> pairs;
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const float gain = gain_of<typename T::Keys>(w), own = factor * (1 / gain);
      pairs.words[w] = pack<float16>(x[Keys::channel_of(w)] * own, x[Keys::channel_of(w) + Keys::kPerHalf] * own);
      sum += (pairs[2 * w] + pairs[2 * w + 1]) * gain;
    }
    sum = sum_over<kLanes>(sum);
    const int piece = octet / Keys::kAdjacent;
    if (exists)
      vectors[row / 8][piece / 4 * Keys::kAdjacent + octet % Keys::kAdjacent][row % 8 * 4 + piece % 4] = pairs;
    if (octet > 0) return;
    powers[row] = __uint_as_float((exponent + 24) << 23);
    sums[row] = sum * 0x1p-24f;
  }
};

}  // namespace opreg::decode
