// How short sequences are shared out. Their tiles' pieces of keys are laid end to end and cut into equal
// ranges, so a skewed batch costs what its bytes cost. A block takes one range of one column, which is a KV
// head with up to kRows of its query heads. The columns of a range run side by side, and so read whole rows
// of the cache between them.
#pragma once

#include "call.cuh"

namespace opreg {

constexpr int kRows = OPREG_ROWS;  // (token, query head) pairs in a decode tile
constexpr int kFewestUnits = 4;    // of a range

struct DecodeGrid {
  int ranges, columns;
  Divisor columns_per_head, heads_per_tile;
  Divisor tokens_per_tile;

  DecodeGrid(const Call& call, int blocks)
      : columns_per_head(ceil_div(call.group, kRows)),
        heads_per_tile(std::min(call.group, kRows)),
        tokens_per_tile(kRows / heads_per_tile.value) {
    columns = call.key.count * columns_per_head.value, ranges = std::max(1, blocks / columns);
  }
};

// The rows of one column that share their reads of a sequence.
struct Tile {
  Sequence sequence;
  int kv_head, first_token, first_head, rows;

  __device__ int token(const DecodeGrid& grid, int row) const { return first_token + grid.heads_per_tile.quotient(row); }
  __device__ int head(const DecodeGrid& grid, int row) const { return first_head + grid.heads_per_tile.remainder(row); }
};

// What one range holds of a tile.
struct Segment {
  Tile tile;
  int first_piece, stop_piece;
  int earlier_ranges;  // that hold pieces of the tile too
  bool ends_tile;
};

// A range's segments, last first: the last is the one that a later range waits for. Used by whole warps.
template <bool kHint = false>
class Segments {
 public:
  __device__ Segments(const Call& call, const DecodeGrid& grid, int worker)
      : call_(call), grid_(grid), range_(worker / grid.columns), column_(worker % grid.columns) {
    int total = 0;
    bool is_sound = true;
    for (int i = 0; i <= call.sequences; i += 32) {
      const Sequence s = call.sequence<kHint>(i + threadIdx.x % 32);
      total += units(s), is_sound &= s.has_sound_bounds;
    }
    is_sound_ = __all_sync(~0u, is_sound);
    total = is_sound_ ? __reduce_add_sync(~0u, total) : units(sequence(call.sequences));
    size_ = max(ceil_div(total, grid.ranges), kFewestUnits);
    stop_ = min((range_ + 1) * size_, total);
    // Bounded, since lengths may change under a hint.
    const auto units_of = [&](int i) { return i == call.sequences + 1 ? total : units(sequence(i)); };
    if (stop_ > range_ * size_) cursor_.advance_to(stop_ - 1, units_of);
  }

  __device__ bool next(Segment& segment) {
    if (stop_ <= range_ * size_) return false;
    Sequence s = sequence(cursor_.sequence);
    while (!kHint && cursor_.start == stop_) s = sequence(--cursor_.sequence), cursor_.start -= units(s);
    const int span = pieces(s) + 1, tile = (stop_ - 1 - cursor_.start) / span;
    const int tile_start = cursor_.start + tile * span, start = max(range_ * size_, tile_start);
    const int kv_head = grid_.columns_per_head.quotient(column_);
    const int skipped = grid_.columns_per_head.remainder(column_) * kRows, token = tile * grid_.tokens_per_tile.value;
    const int tokens = min(s.queries - token, static_cast<int>(grid_.tokens_per_tile.value));
    const int origin = call_.sight(s, 0).first / kPiece;
    segment = {{s, kv_head, token, kv_head * call_.group + skipped, tokens * min(call_.group - skipped, kRows)},
               origin + max(start - tile_start - 1, 0),
               origin + stop_ - tile_start - 1,
               start == tile_start ? 0 : range_ - tile_start / size_,
               stop_ == tile_start + span};
    stop_ = start;
    return true;
  }

 private:
  // With unsound bounds, all rows are padding, and spoilt.
  __device__ Sequence sequence(int i) const {
    return is_sound_ ? call_.sequence<kHint>(i) : Sequence{i, 0, i == call_.sequences ? call_.queries : 0, 0, 0, false, true};
  }

  __device__ int pieces(const Sequence& s) const { return ceil_div(s.keys, kPiece) - call_.sight(s, 0).first / kPiece; }

  // A tile has a unit for each piece, and one for its result.
  __device__ int units(const Sequence& s) const {
    const int tiles = grid_.tokens_per_tile.quotient(s.queries + grid_.tokens_per_tile.value - 1);
    return call_.is_short(s) ? tiles * (pieces(s) + 1) : 0;
  }

  const Call& call_;
  const DecodeGrid& grid_;
  int range_, column_;
  bool is_sound_;
  int size_, stop_;
  Cursor cursor_;
};

}  // namespace opreg
