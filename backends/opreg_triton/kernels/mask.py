"""Which keys a query sees. The rules of all masks are written here, and nowhere else in the kernels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from opreg_triton.kernels.common import Place, head_at

QUERIES_AT_ONCE = tl.constexpr(1024)  # whose ranges one step of a scan reads
COLUMNS_AT_ONCE = tl.constexpr(32)  # of a tree, likewise


class Mask(NamedTuple):
    """The rule for one sequence. Its queries and its keys are both counted from 0."""

    q_len: tl.tensor
    k_len: tl.tensor
    window: tl.tensor | None  # a causal query sees this many keys, up to its own position; None if not causal


class KeyRange(NamedTuple):
    """The keys from `start` up to, and without, `stop`. It is empty if `stop <= start`."""

    start: tl.tensor
    stop: tl.tensor


class TileRanges(NamedTuple):
    any_row: KeyRange  # keys outside it need not be loaded
    every_row: KeyRange  # keys inside it need not be masked


class QueryRange(NamedTuple):
    """As KeyRange, for queries."""

    start: tl.tensor
    stop: tl.tensor


class Viewers(NamedTuple):
    """The queries that see a tile of keys: TileRanges, transposed."""

    any_key: QueryRange  # queries outside it need not be loaded
    every_key: QueryRange  # queries inside it need not be masked


class Tree(NamedTuple):
    """A tile's rows of a `tree_mask`."""

    rows: tl.tensor  # a pointer for each
    column_stride: tl.tensor
    exists: tl.tensor  # for each row
    first_new_key: tl.tensor  # that of column 0; it and those after it have a column, or the sequence is invalid
    own: tl.tensor  # each row's own column
    columns: tl.tensor  # that the sequence has, and that may be read


@triton.jit
def row_range(mask: tl.tuple, query: tl.tensor) -> Any:
    """The keys that a query sees. `query` is one index, or one for each row."""
    if mask.window is None:
        keys = KeyRange(query * 0, query * 0 + mask.k_len)
    else:
        position = mask.k_len - mask.q_len + query
        keys = KeyRange(tl.maximum(position - mask.window + 1, 0), position + 1)
    return keys


@triton.jit
def row_range_in_tree(mask: tl.tuple, tree: tl.tuple) -> Any:
    """As `row_range` with a window, which reaches one key further back for each token in it that the tree hides."""
    keys = row_range(mask, tree.own)
    start = keys.start
    columns = tl.minimum(tl.max(tree.own), tree.columns)
    for back in tl.range(0, columns, loop_unroll_factor=8):  # so that the loads overlap
        column = columns - 1 - back
        allows = tl.load(tree.rows + tl.cast(column, tl.int64) * tree.column_stride, tree.exists, other=1)
        start -= ((allows == 0) & (column < tree.own) & (tree.first_new_key + column >= start)).to(tl.int32)
    return KeyRange(tl.maximum(start, 0), keys.stop)


@triton.jit
def count_skipped(tree: tl.tuple, stop: tl.tensor) -> Any:
    """For each row, how many new tokens before its column `stop` the tree hides. They take up no position."""
    skipped = tl.zeros_like(tree.own)
    for start in range(0, tl.minimum(tl.max(stop), tree.columns), COLUMNS_AT_ONCE):
        column = start + tl.arange(0, COLUMNS_AT_ONCE)[None, :]
        skipped += tl.sum(tl.where(column < stop[:, None], _skips(tree, column), 0), 1)
    return skipped


@triton.jit
def key_positions(first_key: tl.tensor, tree: tl.tuple, KEYS: tl.constexpr) -> Any:
    """[rows, KEYS]: where the keys from `first_key` on stand in each row's own chain, counted from `first_key`."""
    positions = tl.broadcast_to(tl.arange(0, KEYS)[None, :], (tree.own.shape[0], KEYS))
    first_column = first_key - tree.first_new_key
    if first_column + KEYS > 0:
        earlier = count_skipped(tree, tl.zeros_like(tree.own) + first_column)
        positions -= earlier[:, None] + tl.cumsum(_skips(tree, first_column + positions), 1)
    return positions


@triton.jit
def tile_ranges(mask: tl.tuple, first_query: tl.tensor, last_query: tl.tensor) -> Any:
    first = row_range(mask, first_query)
    last = row_range(mask, last_query)
    return TileRanges(KeyRange(first.start, tl.maximum(last.stop, 0)), KeyRange(last.start, first.stop))


@triton.jit
def within_key_range(rows: tl.tuple, key_range: tl.tuple, place: tl.tuple, exists: tl.tensor) -> Any:
    """Each row's KeyRange, cut to the one that the caller gave it. A row that does not exist gets an empty one."""
    at = head_at(key_range, place.outer, place.inner, 0)
    start = tl.load(at, exists, other=0)
    stop = tl.load(at + key_range.element_stride, exists, other=0)
    last = tl.maximum(rows.stop, rows.start)  # both ends are clipped before they are narrowed to 32 bits
    start = tl.minimum(tl.maximum(start, rows.start), last)
    stop = tl.minimum(tl.maximum(stop, rows.start), last)
    return KeyRange(start.to(tl.int32), stop.to(tl.int32))


@triton.jit
def ranges_of_rows(rows: tl.tuple, exists: tl.tensor) -> Any:
    """As `tile_ranges`, for rows whose ranges follow no rule."""
    sees_any = rows.start < rows.stop
    stop = tl.max(tl.where(sees_any, rows.stop, 0))
    any_row = KeyRange(tl.min(tl.where(sees_any, rows.start, stop)), stop)
    every_row = KeyRange(tl.max(tl.where(exists, rows.start, 0)), tl.min(tl.where(exists, rows.stop, stop)))
    return TileRanges(any_row, every_row)


@triton.jit
def column_range(mask: tl.tuple, key: tl.tensor) -> Any:
    """The queries that see a key: the inverse of `row_range`."""
    if mask.window is None:
        queries = QueryRange(key * 0, key * 0 + mask.q_len)
    else:
        first = key - (mask.k_len - mask.q_len)
        queries = QueryRange(tl.maximum(first, 0), tl.minimum(tl.maximum(first + mask.window, 0), mask.q_len))
    return queries


@triton.jit
def viewers_of(mask: tl.tuple, keys: tl.tuple) -> Any:
    """The Viewers of a KeyRange that is not empty."""
    first = column_range(mask, keys.start)
    last = column_range(mask, keys.stop - 1)
    return Viewers(QueryRange(first.start, last.stop), QueryRange(last.start, first.stop))


@triton.jit
def viewers_within_key_range(mask: tl.tuple, keys: tl.tuple, key_range: tl.tuple, origin: tl.tuple) -> Any:
    """As `viewers_of`, by a scan of the queries' ranges. `origin` is the Place of the sequence's first query."""
    among = viewers_of(mask, keys).any_key
    any_key = QueryRange(among.stop, among.start)
    every_key = any_key
    seeing_all = among.start * 0
    for start in range(among.start, among.stop, QUERIES_AT_ONCE):
        query = start + tl.arange(0, QUERIES_AT_ONCE)
        place = Place(origin.outer, origin.inner + query)
        rows = within_key_range(row_range(mask, query), key_range, place, query < among.stop)
        sees_all = (rows.start <= keys.start) & (rows.stop >= keys.stop)
        any_key = _including(any_key, query, tl.maximum(rows.start, keys.start) < tl.minimum(rows.stop, keys.stop))
        every_key = _including(every_key, query, sees_all)
        seeing_all += tl.sum(sees_all.to(tl.int32))
    is_unbroken = seeing_all == every_key.stop - every_key.start
    return Viewers(
        QueryRange(any_key.start, tl.maximum(any_key.stop, any_key.start)),
        QueryRange(every_key.start, tl.where(is_unbroken, every_key.stop, every_key.start)),
    )


@triton.jit
def sequence_range(mask: tl.tuple) -> Any:
    """The keys that some query of the sequence sees."""
    return KeyRange(row_range(mask, mask.q_len * 0).start, mask.k_len)


@triton.jit
def most_keys(mask: tl.tuple) -> Any:
    """An upper bound on the keys that one tile sees, by which the work is shared out."""
    return mask.k_len if mask.window is None else tl.minimum(mask.k_len - mask.q_len, mask.window) + mask.q_len


@triton.jit
def visible(first_key: tl.tensor, rows: tl.tuple, tree: tl.tuple, KEYS: tl.constexpr) -> Any:
    """[rows, KEYS]: which keys from `first_key` on lie in each row's KeyRange, and are allowed by the Tree, if any."""
    count = tl.maximum(rows.stop - rows.start, 0).to(tl.uint32)
    # Unsigned, so that one comparison tests both ends.
    offset = ((first_key - rows.start)[:, None] + tl.arange(0, KEYS)[None, :]).to(tl.uint32)
    is_seen = offset < count[:, None]
    if tree is not None:
        column = (first_key - tree.first_new_key + tl.arange(0, KEYS))[None, :]
        is_new = is_seen & tree.exists[:, None] & (column >= 0)
        allows = tl.load(tree.rows[:, None] + column.to(tl.int64) * tree.column_stride, is_new, other=0)
        is_seen &= (column < 0) | (allows != 0)
    return is_seen


@triton.jit
def visible_to(first_query: tl.tensor, columns: tl.tuple, QUERIES: tl.constexpr) -> Any:
    """[keys, QUERIES]: which queries from `first_query` on lie in each key's QueryRange.

    With the single comparison of `visible`, the compiler would keep a whole tile of offsets in registers across steps.
    """
    offset = tl.arange(0, QUERIES)[None, :]
    return (offset >= (columns.start - first_query)[:, None]) & (offset < (columns.stop - first_query)[:, None])


@triton.jit
def _skips(tree: tl.tuple, column: tl.tensor) -> Any:
    """[rows, columns]: 1 for each new token, besides its own, that a row hides."""
    is_other = tree.exists[:, None] & (column >= 0) & (column < tree.columns) & (column != tree.own[:, None])
    allows = tl.load(tree.rows[:, None] + column.to(tl.int64) * tree.column_stride, is_other, other=1)
    return (allows == 0).to(tl.int32)


@triton.jit
def _including(queries: tl.tuple, query: tl.tensor, is_chosen: tl.tensor) -> Any:
    """The QueryRange, widened to hold each chosen `query`."""
    start = tl.min(tl.where(is_chosen, query, queries.start))
    stop = tl.max(tl.where(is_chosen, query + 1, queries.stop))
    return QueryRange(tl.minimum(start, queries.start), tl.maximum(stop, queries.stop))
