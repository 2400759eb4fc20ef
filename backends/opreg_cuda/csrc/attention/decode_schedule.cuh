// How short sequences are shared out. Their tiles' pieces of keys are laid end to end and cut into equal
// ranges, so a skewed batch costs what its bytes cost. A block takes one range of one column, which is a KV
// head with up to kRows of its query heads. The columns of a range run side by side, and so read whole rows
// of the cache between them.
//
// A range that holds parts of two tiles starts and ends twice. So where tiles are few, each gets whole ranges
// of its own, unless that makes the ranges longer by more than it saves.
#pragma once

#include "call.cuh"

namespace opreg {

constexpr int kRows = OPREG_ROWS;  // (token, query head) pairs in a decode tile
constexpr int kManyRanges = 33;    // joining more costs more than a second block on each SM gains
constexpr int kTileUnits = 12;     // what starting and ending a tile costs, in pieces; fitted on skewed batches
constexpr int kFewestUnits = 1 + kTileUnits;  // of a range

struct DecodeGrid {
  int ranges, columns;
  Divisor columns_per_head, heads_per_tile;
  Divisor tokens_per_tile;

  DecodeGrid(const Call& call, int sms, int blocks)
      : columns_per_head(ceil_div(call.group, kRows)),
        heads_per_tile(std::min(call.group, kRows)),
        tokens_per_tile(kRows / heads_per_tile.value) {
    columns = call.key.count * columns_per_head.value,
    ranges = std::clamp(blocks / columns, 1, std::max(kManyRanges, sms / columns));
  }
};

// The rows of one column that share their reads of a sequence.
struct Tile {
  Sequence sequence;
  int kv_head, first_token, first_head, rows;

  __device__ int token(const DecodeGrid& grid, int row) const {
    return first_token + grid.heads_per_tile.quotient(row);
  }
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
// `look(i)` describes sequence i.
class Segments {
 public:
  Segments() = default;

  template <class Look>
  __device__ Segments(const Call& call, const DecodeGrid& grid, int worker, Look look)
      : range_(worker / grid.columns), column_(worker % grid.columns) {
    int total = 0;
    bool is_sound = true;
    Sequence s;
    for (int i = 0; i <= call.sequences; i += 32) {
      s = look(i + threadIdx.x % 32);
      total += units(call, grid, s), is_sound &= s.has_sound_bounds;
    }
    is_sound_ = __all_sync(~0u, is_sound);
    const auto units_of = [&](int i) { return units(call, grid, sequence(call, i, look)); };
    total = is_sound_ ? __reduce_add_sync(~0u, total) : units_of(call.sequences);
    size_ = max(ceil_div(total, grid.ranges), kFewestUnits);
    if (!OPREG_PREFILL && is_sound_ && call.sequences < 32) {  // so each thread still holds its sequence
      const int ranges = try_whole_ranges(call, grid, s);
      if (part_) total = ranges, size_ = 1;
    }
    stop_ = min((range_ + 1) * size_, total);
    if (stop_ > range_ * size_) cursor_.advance_to(stop_ - 1, units_of);
  }

  template <class Look>
  __device__ bool next(const Call& call, const DecodeGrid& grid, Look look, Segment& segment) {
    if (stop_ <= range_ * size_) return false;
    Sequence s = sequence(call, cursor_.sequence, look);
    while (cursor_.start == stop_) s = sequence(call, --cursor_.sequence, look), cursor_.start -= units(call, grid, s);
    const int count = pieces(call, s), span = tile_units(count), tile = (stop_ - 1 - cursor_.start) / span;
    const int tile_start = cursor_.start + tile * span, start = max(range_ * size_, tile_start);
    const int kv_head = grid.columns_per_head.quotient(column_);
    const int skipped = grid.columns_per_head.remainder(column_) * kRows, token = tile * grid.tokens_per_tile.value;
    const int tokens = min(s.queries - token, static_cast<int>(grid.tokens_per_tile.value));
    const auto piece_at = [&](int unit) {  // a tile's own cost is spread over its pieces
      const int before = __float2int_rn(__fdividef(count, span) * (unit - tile_start));
      return call.sight(s, 0).first / kPiece + (unit == tile_start + span ? count : min(before, count));
    };
    segment = {{s, kv_head, token, kv_head * call.group + skipped, tokens * min(call.group - skipped, kRows)},
               piece_at(start),
               piece_at(stop_),
               start == tile_start ? 0 : range_ - tile_start / size_,
               stop_ == tile_start + span};
    stop_ = start;
    return true;
  }

 private:
  // Sets `part_` if each tile can have ranges of its own, and returns how many are then in use.
  __device__ int try_whole_ranges(const Call& call, const DecodeGrid& grid, const Sequence& own) {
    const int least = max(ceil_div(__reduce_add_sync(~0u, tiles(call, grid, own) * pieces(call, own)), grid.ranges), 1);
    for (int more = 0; more < kTileUnits; more = max(1, 2 * more)) {
      part_ = least + more;
      const int ranges = __reduce_add_sync(~0u, units(call, grid, own));
      if (ranges <= grid.ranges) return ranges;
    }
    return part_ = 0;
  }

  // With unsound bounds, all rows are padding, and spoilt.
  template <class Look>
  __device__ Sequence sequence(const Call& call, int i, Look look) const {
    return is_sound_ ? look(i) : Sequence{i, 0, i == call.sequences ? call.queries : 0, 0, 0, false, true};
  }

  __device__ static int pieces(const Call& call, const Sequence& s) {
    return ceil_div(s.keys, kPiece) - call.sight(s, 0).first / kPiece;
  }

  __device__ static int tiles(const Call& call, const DecodeGrid& grid, const Sequence& s) {
    return call.is_short(s) ? grid.tokens_per_tile.quotient(s.queries + grid.tokens_per_tile.value - 1) : 0;
  }

  __device__ int tile_units(int pieces) const { return part_ ? max(ceil_div(pieces, part_), 1) : pieces + kTileUnits; }

  __device__ int units(const Call& call, const DecodeGrid& grid, const Sequence& s) const {
    return tiles(call, grid, s) * tile_units(pieces(call, s));
  }

  int range_ = 0, column_ = 0, size_ = 0, stop_ = 0;
  int part_ = 0;  // the most pieces of a range, if each tile has ranges of its own. A unit is then a range
  bool is_sound_ = true;
  Cursor cursor_;
};

}  // namespace opreg
