// Blocks of 16 x 16 numbers that a warp holds, as its MMA takes and gives them.
#pragma once

#include "arch/sm80.cuh"
#include "arch/swizzle.cuh"

namespace opreg {

constexpr int kBlock = 16;
constexpr int kOwnedOfBlock = 8;  // by a lane

// Of a lane's element i. Its elements from 8 on lie in the blocks to the right.
__device__ inline int row_of(int i) { return threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
__device__ inline int column_of(int i) { return threadIdx.x % 4 * 2 + i % 2 + i / 4 * 8; }

template <class T>
using Block = Vector<T, kOwnedOfBlock>;

// The block whose elements are `element(i)`.
template <class T, class Function>
__device__ Block<T> block_of(Function element) {
  Block<T> block;
#pragma unroll
  for (int i = 0; i < block.kWords; ++i) block.words[i] = pack<T>(element(2 * i), element(2 * i + 1));
  return block;
}

// sums += a b^T
template <class T>
__device__ void add_product(float* sums, const Block<T>& a, const Block<T>& b) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    auto& own = *reinterpret_cast<float (*)[4]>(sums + 4 * half);
    mma<T>(own, a.words[0], a.words[1], a.words[2], a.words[3], b.words[half], b.words[2 + half]);
  }
}

template <class T, class Tile>
__device__ T* element_of(Tile& tile, unsigned row, unsigned column) {
  return reinterpret_cast<T*>(tile.at(column / 64, row, column % 64 / 8)) + column % 8;
}

// What a lane passes to ldmatrix for a block of a SwizzledTile. `row` and `column` count blocks.
template <bool kTransposed, class Tile>
__device__ uint4* matrix_row(Tile& tile, unsigned row, unsigned column) {
  const unsigned lane = threadIdx.x % 32;
  const unsigned down = kTransposed ? lane / 16 : lane / 8 % 2, right = kTransposed ? lane / 8 % 2 : lane / 16;
  return tile.at(column / 4, down * 8 + lane % 8, column % 4 * 2 + right) + tile.row_offset(row * kBlock);
}

template <class T, bool kTransposed = false, class Tile>
__device__ Block<T> load_block(Tile& tile, int row, int column) {
  Block<T> block;
  ldmatrix<kTransposed>(block.words, matrix_row<kTransposed>(tile, row, column));
  return block;
}

template <class T, class Tile>
__device__ void store_block(Tile& tile, int row, int column, const Block<T>& block) {
#pragma unroll
  for (int i = 0; i < block.kWords; ++i) {
    T* pair = element_of<T>(tile, row * kBlock + row_of(2 * i), column * kBlock + column_of(2 * i));
    *reinterpret_cast<uint32_t*>(pair) = block.words[i];
  }
}

// As four matrices of 8 x 8, so that a warp writes and reads it in whole lines.
struct alignas(16) StoredBlock {
  uint32_t words[4][32];

  template <class T>
  __device__ void operator=(const Block<T>& block) {
#pragma unroll
    for (int i = 0; i < block.kWords; ++i) words[i][threadIdx.x % 32] = block.words[i];
  }

  // From shared memory.
  template <class T>
  __device__ Block<T> transposed() const {
    Block<T> block;
    ldmatrix<true>(block.words, reinterpret_cast<const uint4*>(words) + threadIdx.x % 32);
    return {{block.words[0], block.words[2], block.words[1], block.words[3]}};
  }

  // From global memory: a cp.async by a whole warp.
  template <class Tile>
  __device__ void copy_to(Tile& tile, unsigned row, unsigned column) const {
    cp_async_or_zero<128>(matrix_row<false>(tile, row, column),
                          reinterpret_cast<const uint4*>(words) + threadIdx.x % 32, true);
  }
};

// Each of 128 threads calls `visit(vector, row, column, address)` for its vectors of 8 elements in a tile. `address`
// is their place in a matrix that begins at `first`, and has its rows `stride` apart.
template <int kRows, int kColumns, class T, class Visit>
__device__ void for_own_vectors(SwizzledTile<kRows, kColumns>& tile, T* first, int64_t stride, Visit visit) {
  constexpr int kAcross = kColumns > 64 ? 16 : 8, kDown = 128 / kAcross;
  const unsigned thread = threadIdx.x;
  const int row = thread / kAcross, column = thread % kAcross * 8;
  if (column >= kColumns) return;
  uint4* vector = tile.at(column / 64, row, column % 64 / 8);
  first += row * stride + column;
#pragma unroll
  for (int down = 0; down < kRows; down += kDown, first += kDown * stride) {
    visit(vector[tile.row_offset(down)], row + down, column, first);
  }
}

// A cp.async by 128 threads. The rest of the tile becomes 0.
template <int kRows, int kColumns, class T>
__device__ void copy_rows(SwizzledTile<kRows, kColumns>& tile, const T* first, int64_t stride, int rows,
                          int columns = kColumns) {
  for_own_vectors(tile, first, stride, [&](uint4& to, int row, int column, const T* from) {
    cp_async_or_zero<128>(&to, from, row < rows && column < columns);
  });
}

}  // namespace opreg
