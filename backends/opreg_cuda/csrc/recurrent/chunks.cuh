// How a prompt is cut into chunks, and what `prepare` leaves for `scan` in the workspace.
//
// With S the state before a chunk, and the chunk's tokens as the rows of Q, K and V:
//
//   U  = solver (V - K' S^T)       what each token adds to the state, times its key
//   O  = Q' S^T + scores U         the results
//   S' = decay S + U^T K"          the state after the chunk
//
// K' and Q' are normalised and decayed from the chunk's start, and K" to its end. `solver` and `scores` are lower
// triangular, and do not depend on S. So `prepare` makes them for all chunks at once, and only `scan` is sequential.
#pragma once

#include "recurrent/batch.cuh"
#include "recurrent/blocks.cuh"

namespace opreg {

constexpr int kChunk = 64;
constexpr int kBands = kChunk / kBlock;  // of a chunk's tokens
constexpr int kLongestUnchunked = 8;

// Whether K', Q' and K" are stored. Otherwise they are the caller's rows, and a factor for each token goes to the other
// operand. A gate for each channel has no such factor, and float16 has no range for it.
template <class T>
constexpr bool kStoresRows = T::kGatesChannels || std::is_same_v<typename T::Element, float16>;

enum RowKind { kKeys, kQueries, kKeysToEnd, kRowKinds };
enum Triangle { kSolver, kScores, kTriangles };

constexpr int kTriangleBlocks = kBands * (kBands + 1) / 2;
__device__ constexpr unsigned place_in_triangle(unsigned row, unsigned column) { return row * (row + 1) / 2 + column; }

// Those of tokens are ordered by the four lanes that share a row of a product. The keys' are negated.
template <class T, bool = kStoresRows<T>>
struct alignas(16) Factors {
  float of_queries[4][kChunk / 4];
  typename T::Element of_keys[4][kChunk / 4], of_keys_to_end[4][kChunk / 4];
  float decay, rest_of_line[31];
};

template <class T>
struct alignas(16) Factors<T, true> {
  float decays[T::kKeySize];
};

// Of one chunk and value head. recurrent.py knows its size.
template <class T, bool = kStoresRows<T>>
struct Record {
  StoredBlock triangles[kTriangles][kTriangleBlocks];
  Factors<T> factors;
};

template <class T>
struct Record<T, true> : Record<T, false> {
  typename T::Element rows[kRowKinds][kChunk][T::kKeySize];
};

struct Prompt {
  Sequence sequence;
  int first_chunk;
};

// The sequences that are chunked, the longest first.
struct alignas(16) Prompts {
  int count;
  int64_t tokens;

  __device__ Prompt& operator[](int rank) { return reinterpret_cast<Prompt*>(this + 1)[rank]; }
};

template <class T>
struct Workspace {
  Record<T>* records;  // by chunk and value head
  Prompts* prompts;
};

__device__ inline bool is_chunked(const Sequence& sequence) {
  return sequence.is_live && sequence.length() > kLongestUnchunked;
}

// Chunks are numbered with gaps, so that a sequence's first number follows from where it begins.
__host__ __device__ inline int first_chunk(int sequence, int begin) {
  return begin / kChunk + (sequence < begin / kLongestUnchunked ? sequence : begin / kLongestUnchunked);
}

struct Chunk {
  Sequence sequence;
  int begin;

  // By a whole warp. A number in a gap gives no tokens.
  __device__ static Chunk numbered(const StateBatch& batch, int chunk) {
    const int number =
        find_last(batch.sequences, [&](int each) { return first_chunk(each, batch.bound(each)) <= chunk; });
    const Sequence sequence = batch[number];
    const int64_t offset = int64_t{chunk - first_chunk(number, sequence.begin)} * kChunk;
    const bool exists = is_chunked(sequence) && offset >= 0 && offset < sequence.length();
    return {sequence, exists ? sequence.begin + static_cast<int>(offset) : sequence.end};
  }

  __device__ int tokens() const { return min(sequence.end - begin, kChunk); }
};

// The states that are saved before a chunk's last token. `scan` never has them. It leaves the state before the chunk in
// the first one's slot, from which `tokenwise` works them all out.
struct EarlySaves {
  int64_t first_slot = -1;
  int tokens = 0;  // up to the last one

  // By a whole warp.
  __device__ static EarlySaves of(const StateBatch& batch, const Chunk& chunk) {
    EarlySaves saves;
    for (int first = 0; batch.save_slots.data && first < kChunk; first += 32) {
      const int own = first + threadIdx.x % 32;
      const int64_t target = own < chunk.tokens() - 1 ? batch.target(chunk.sequence, chunk.begin + own) : -1;
      const uint32_t lanes = __ballot_sync(kAllLanes, target >= 0);
      if (lanes && !saves.tokens) saves.first_slot = __shfl_sync(kAllLanes, target, __ffs(lanes) - 1);
      if (lanes) saves.tokens = first + 32 - __clz(lanes);
    }
    return saves;
  }
};

}  // namespace opreg
