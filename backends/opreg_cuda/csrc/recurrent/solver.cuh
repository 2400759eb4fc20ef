// A chunk's two triangles, from the products of its decayed rows. They are cut into blocks, in bands of 16 tokens.
//
// Token i's update is beta_i (r_i - sum over j < i of (k_i k_j) u_j). With `links` for the factors of u_j, the solver
// is (1 - links)^-1 diag(beta). The inverse is made in float16, which has three more bits than bfloat16.
#pragma once

#include "recurrent/chunks.cuh"

namespace opreg {

// A block of the products of keys and of queries with keys. Entry (i, j) holds the decay from token j to token i.
struct Grams {
  float of_keys[kOwnedOfBlock] = {}, of_queries[kOwnedOfBlock] = {};
};

// A warp's. The lowest bands have the most work, so they take turns on an SM's four schedulers.
__device__ inline int own_band() { return (threadIdx.x / 32 + blockIdx.x) % kBands; }

// Whether a lane's element i pairs the upper half of an aligned run of 2 << level tokens with its lower half.
__device__ inline bool is_at_level(int i, int level) {
  return row_of(i) > column_of(i) && (row_of(i) ^ column_of(i)) >> level == 1;
}

__device__ inline Block<float16> identity() {
  return block_of<float16>([](int i) { return row_of(i) == column_of(i) ? 1.f : 0.f; });
}

// From links to (1 - links)^-1, on the diagonal. If x inverts runs of one length, x + x links x inverts those of twice
// that, with only the links between their halves. The MMA transposes its right operand, so x is kept both ways.
__device__ inline void invert_block(float (&block)[kOwnedOfBlock]) {
  const auto links = Block<float16>::rounded(block);
  float transposed[kOwnedOfBlock] = {};
#pragma unroll
  for (int i = 0; i < kOwnedOfBlock; ++i) block[i] = is_at_level(i, 0) ? block[i] : row_of(i) == column_of(i);
  add_product(transposed, identity(), Block<float16>::rounded(block));
#pragma unroll
  for (int level = 1; 1 << level < kBlock; ++level) {
    Block<float16> between;  // both elements of a word are at the same level
#pragma unroll
    for (int i = 0; i < between.kWords; ++i) between.words[i] = is_at_level(2 * i, level) ? links.words[i] : 0;
    const auto x = Block<float16>::rounded(block);
    float linked[kOwnedOfBlock] = {};  // (links x)^T
    add_product(linked, Block<float16>::rounded(transposed), between);
    add_product(block, x, Block<float16>::rounded(linked));
    if (2 << level < kBlock) add_product(transposed, Block<float16>::rounded(linked), x);
  }
}

// In shared memory: the blocks of `links` below the diagonal, and those of the inverse on it.
using Links = StoredBlock[kTriangleBlocks];

// By a warp, for one block. Above the diagonal, `grams` may hold anything.
template <bool kIsDiagonal, class T>
__device__ void store_grams(const Grams& grams, int row, int column, const float* betas, Links& links,
                            Record<T>& record) {
  const int place = place_in_triangle(row, column);
  record.triangles[kScores][place] = block_of<typename T::Element>(
      [&](int i) { return !kIsDiagonal || column_of(i) <= row_of(i) ? grams.of_queries[i] : 0.f; });
  float own[kOwnedOfBlock];
#pragma unroll
  for (int i = 0; i < kOwnedOfBlock; ++i) own[i] = -betas[row * kBlock + row_of(i)] * grams.of_keys[i];
  if constexpr (kIsDiagonal) invert_block(own);
  links[place] = Block<float16>::rounded(own);
}

// By a warp, for its band, once all `links` are there. As x (1 - links) = 1, a block follows from those to its right.
template <class T>
__device__ void store_solver(const float* betas, const Links& links, Record<T>& record) {
  const int band = own_band();
  const auto link = [&](int row, int column) { return links[place_in_triangle(row, column)].transposed<float16>(); };
  Block<float16> found[kBands];
#pragma unroll
  for (int left = 0; left < kBands; ++left) {
    if (left > band) break;
    const int column = band - left;
    float linked[kOwnedOfBlock] = {}, inverse[kOwnedOfBlock] = {};
#pragma unroll
    for (int i = 0; i < left; ++i) add_product(linked, found[i], link(band - i, column));
    add_product(inverse, left ? Block<float16>::rounded(linked) : identity(), link(column, column));
    found[left] = Block<float16>::rounded(inverse);
    record.triangles[kSolver][place_in_triangle(band, column)] =
        block_of<typename T::Element>([&](int i) { return inverse[i] * betas[column * kBlock + column_of(i)]; });
  }
}

}  // namespace opreg
