// How decodes are shared out (split-KV). Their tiles' chunks of keys are laid end to end and cut into equal
// splits, so a skewed batch costs what its bytes cost. A worker takes one split of one column, which is a KV
// head with up to kRows of its query heads. The columns of a split run side by side, and so read whole rows
// of the cache between them.
//
// A split that holds parts of two tiles starts and ends twice. So where tiles are few, each gets whole splits
// of its own, unless that makes the splits longer by more than it saves.
#pragma once

#include "attention/paged_kv.cuh"

namespace opreg::decode {

constexpr int kManySplits = 33;  // combining more costs more than a second block on each SM gains
constexpr int kTileUnits = 12;   // what starting and ending a tile costs, in chunks; fitted on skewed batches
constexpr int kFewestUnits = 1 + kTileUnits;  // of a split

struct Grid {
  int splits, columns;
  Divisor columns_per_head, heads_per_tile;
  Divisor tokens_per_tile;

  // `rows` are the (token, query head) pairs of a tile.
  template <class T>
  Grid(const Params<T>& p, int rows, int sms, int blocks)
      : columns_per_head(ceil_div(p.group, rows)),
        heads_per_tile(std::min(p.group, rows)),
        tokens_per_tile(rows / heads_per_tile.value) {
    columns = p.key.count * columns_per_head.value;
    // A second block on an SM hides the change of tiles, but keeps the next kernel from starting early.
    const int64_t tiles = int64_t{p.sequences} * columns;
    const bool is_large = p.sequences >= 8 && (tiles >= 64 || tiles * std::min(p.keys, p.window) >= 1 << 18);
    splits = std::clamp(blocks / columns, 1, is_large ? blocks : std::max(kManySplits, sms / columns));
  }

  __host__ __device__ int workers() const { return splits * columns; }
};

// The rows of one column that share their reads of a sequence.
struct Tile {
  Sequence sequence;
  int kv_head, first_token, first_head, rows;

  __device__ int token(const Grid& grid, int row) const { return first_token + grid.heads_per_tile.quotient(row); }
  __device__ int head(const Grid& grid, int row) const { return first_head + grid.heads_per_tile.remainder(row); }
};

// What one split holds of a tile.
struct Segment {
  Tile tile;
  int first_chunk, stop_chunk;
  int earlier_splits;  // that hold chunks of the tile too
  bool ends_tile;
  bool has_many_splits;
};

// A split's segments, last first: the last is the one that a later split waits for. Used by whole warps.
// `look(i)` describes sequence i.
template <class T, int kRows, int kWarps>
class Segments {
 public:
  Segments() = default;

  // More than 31 sequences need `totals`, in shared memory. All of the block's warps must then come, and each counts a
  // run of them.
  template <class Look>
  __device__ Segments(const Params<T>& p, const Grid& grid, int worker, Look look, int* totals = nullptr)
      : split_(worker / grid.columns), column_(worker % grid.columns) {
    const int lane = threadIdx.x % 32, warp = totals ? uniform(threadIdx.x / 32) : 0;
    const int run = totals ? (p.sequences / (32 * kWarps) + 1) * 32 : 32;
    int total = 0;
    bool is_valid = true;
    Sequence s;
    for (int i = 0; i < run; i += 32) {
      s = look(warp * run + i + lane);
      total += units(p, grid, s);
      is_valid &= s.has_valid_bounds;
    }
    if (totals) {
      total = __all_sync(kAllLanes, is_valid) ? __reduce_add_sync(kAllLanes, total) : -1;
      if (lane == 0) totals[warp] = total;
      __syncthreads();
      total = lane < kWarps ? totals[lane] : 0;
      is_valid = total >= 0;
    }
    const int own_total = total;
    is_valid_ = __all_sync(kAllLanes, is_valid);
    const auto units_of = [&](int i) { return units(p, grid, sequence(p, i, look)); };
    total = is_valid_ ? __reduce_add_sync(kAllLanes, total) : units_of(p.sequences);
    size_ = max(ceil_div(total, grid.splits), kFewestUnits);
    if (is_valid_ && !totals) {  // so each lane still holds its sequence
      const int splits = try_whole_splits(p, grid, s);
      if (chunks_per_split_) {
        total = splits;
        size_ = 1;
      }
    }
    stop_ = min((split_ + 1) * size_, total);
    if (stop_ <= split_ * size_) return;
    if (totals && is_valid_) {
      cursor_.advance_to(stop_ - 1, [&](int) { return own_total; });
      cursor_.sequence *= run;
    }
    cursor_.advance_to(stop_ - 1, units_of);
  }

  template <class Look>
  __device__ bool next(const Params<T>& p, const Grid& grid, Look look, Segment& segment) {
    if (stop_ <= split_ * size_) return false;
    Sequence s = sequence(p, cursor_.sequence, look);
    while (cursor_.start == stop_) {
      s = sequence(p, --cursor_.sequence, look);
      cursor_.start -= units(p, grid, s);
    }
    const int count = chunks(p, s);
    const int span = tile_units(count);
    const int tile = (stop_ - 1 - cursor_.start) / span;
    const int tile_start = cursor_.start + tile * span;
    const int start = max(split_ * size_, tile_start);
    const int kv_head = grid.columns_per_head.quotient(column_);
    const int skipped = grid.columns_per_head.remainder(column_) * kRows;
    const int token = tile * grid.tokens_per_tile.value;
    const int tokens = min(s.queries - token, static_cast<int>(grid.tokens_per_tile.value));
    const auto chunk_at = [&](int unit) {  // a tile's own cost is spread over its chunks
      const int before = __float2int_rn(__fdividef(count, span) * (unit - tile_start));
      return first_chunk(p, s) + (unit == tile_start + span ? count : min(before, count));
    };
    segment = {{s, kv_head, token, kv_head * p.group + skipped, tokens * min(p.group - skipped, kRows)},
               chunk_at(start),
               chunk_at(stop_),
               start == tile_start ? 0 : split_ - tile_start / size_,
               stop_ == tile_start + span,
               span > kManySplits * int64_t{size_}};
    stop_ = start;
    return true;
  }

 private:
  // Sets `chunks_per_split_` if each tile can have splits of its own, and returns how many are then in use.
  __device__ int try_whole_splits(const Params<T>& p, const Grid& grid, const Sequence& own) {
    const int least = max(ceil_div(__reduce_add_sync(kAllLanes, tiles(p, grid, own) * chunks(p, own)), grid.splits), 1);
    for (int more = 0; more < kTileUnits; more = max(1, 2 * more)) {
      chunks_per_split_ = least + more;
      const int splits = __reduce_add_sync(kAllLanes, units(p, grid, own));
      if (splits <= grid.splits) return splits;
    }
    chunks_per_split_ = 0;
    return 0;
  }

  // With invalid bounds, all rows are padding, and NaN.
  template <class Look>
  __device__ Sequence sequence(const Params<T>& p, int i, Look look) const {
    return is_valid_ ? look(i) : Sequence{i, 0, i == p.sequences ? p.queries : 0, 0, 0, false, true};
  }

  __device__ static int first_chunk(const Params<T>& p, const Sequence& s) {
    return p.mask().keys_of_all(s).first / kChunkKeys;
  }

  __device__ static int chunks(const Params<T>& p, const Sequence& s) {
    return ceil_div(s.keys, kChunkKeys) - first_chunk(p, s);
  }

  __device__ static int tiles(const Params<T>& p, const Grid& grid, const Sequence& s) {
    return grid.tokens_per_tile.quotient(s.queries + grid.tokens_per_tile.value - 1);
  }

  __device__ int tile_units(int chunks) const {
    return chunks_per_split_ ? max(ceil_div(chunks, chunks_per_split_), 1) : chunks + kTileUnits;
  }

  __device__ int units(const Params<T>& p, const Grid& grid, const Sequence& s) const {
    return tiles(p, grid, s) * tile_units(chunks(p, s));
  }

  int split_ = 0, column_ = 0, size_ = 0, stop_ = 0;
  int chunks_per_split_ = 0;  // at most, if each tile has splits of its own. A unit is then a split
  bool is_valid_ = true;
  Cursor cursor_;
};

}  // namespace opreg::decode
