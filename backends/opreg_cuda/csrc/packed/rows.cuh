// Writing and reading a whole row of a packed cache, at any address. A team of lanes owns the row, and each lane
// adjacent channels.
#pragma once

#include "packed/codes.cuh"
#include "packed/rotation.cuh"

namespace opreg {

template <class C, int kSize, int kLanes>
class PackedRow {
 public:
  static constexpr int kOwned = std::max(next_power_of_two(kSize) / kLanes, 2);
  static_assert(kLanes <= 32 && kOwned <= 32);

  __device__ PackedRow(const Heads<uint8>& cache, int64_t block, int row, int head)
      : codes_(cache.at(block, row, head)), header_(header_of(cache, codes_, row)) {}

  __device__ static int first() { return threadIdx.x % kLanes * kOwned; }
  __device__ static bool has_elements() { return kLanes * kOwned == kSize || first() < kSize; }

  // `row` is aligned to 16 bytes.
  template <class Element>
  __device__ void write(const Element* row) const {
    const auto loaded = Vector<Element, kOwned>::load(row + (has_elements() ? first() : 0));
    float x[kOwned];
#pragma unroll
    for (int i = 0; i < kOwned; ++i) x[i] = loaded[i];
    rotate_row<C, kSize>(x, first(), team_of<kLanes>());
    float low = INFINITY, high = -INFINITY;
#pragma unroll
    for (float element : x) {
      low = fminf(low, has_elements() ? element : low);
      high = fmaxf(high, has_elements() ? fminf(element, INFINITY) : high);  // NaN counts as infinity
    }
    const auto header =
        Header::of<C>(-max_over<kLanes>(-low, team_of<kLanes>()), max_over<kLanes>(high, team_of<kLanes>()));
    const float reciprocal = __frcp_rn(header.step());
    Codes<C, kOwned> codes{};
#pragma unroll
    for (int i = 0; i < kOwned; ++i)
      codes.words[i * C::kBits / 32] |= header.template code_of<C>(x[i], reciprocal) << i * C::kBits % 32;
    if (has_elements()) store_bytes<kBytes>(codes, codes_ + C::stored(first()));
    if (first() == 0) store_bytes<kHeaderBytes>(Vector<uint8, 4>{{header.word}}, header_);
  }

  __device__ void read(float (&x)[kOwned]) const {
    const auto codes = load_bytes<kBytes>(codes_ + (has_elements() ? C::stored(first()) : 0));
    decode_codes<C>(codes.words, {load_bytes<kHeaderBytes>(header_).words[0]}, x);
    unrotate_row<C, kSize>(x, first(), team_of<kLanes>());
  }

 private:
  static constexpr int kBytes = C::stored(kOwned);

  template <int kCount>
  __device__ static bool is_one_access(const uint8* address) {
    return kCount >= 4 && kCount <= 16 && reinterpret_cast<uintptr_t>(address) % kCount == 0;
  }

  template <int kCount, int N>
  __device__ static void store_bytes(const Vector<uint8, N>& bytes, uint8* to) {
    if (is_one_access<kCount>(to)) return bytes.store(to);
#pragma unroll
    for (int i = 0; i < kCount; ++i) to[i] = bytes.bits(i);
  }

  template <int kCount, class Bytes = Codes<Coding<uint8>, kCount>>
  __device__ static Bytes load_bytes(const uint8* from) {
    if (is_one_access<kCount>(from)) return Bytes::load(from);
    Bytes bytes{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) bytes.set_bits(i, from[i]);
    return bytes;
  }

  uint8 *codes_, *header_;
};

}  // namespace opreg
