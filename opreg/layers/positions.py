"""The three positions that MRoPE gives each token of a prompt with images and videos."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.core.errors import InvalidInputError, quoted
from opreg.layers.configs.config_file import opened
from opreg.layers.configs.vision import Placeholders, vision_family

Grids = Tensor | Sequence[Sequence[int]]


class _Span(NamedTuple):
    """What one unbroken run of placeholder tokens stands for. Its sizes count tokens."""

    source: str  # for messages
    frames: int
    rows: int
    columns: int
    interval: Tensor | float = 1  # positions from one frame to the next

    def positions(self) -> Tensor:
        frames, rows, columns = (torch.arange(n, device="cpu") for n in (self.frames, self.rows, self.columns))
        # A product of integers and a Python float would take torch's default dtype.
        times = (frames if isinstance(self.interval, Tensor) else frames.float()) * self.interval
        if not times[-1] < 2**31:
            raise InvalidInputError(f"second_per_grid_ts puts the last frame of {self.source} beyond position 2**31")
        return torch.cartesian_prod(times.long(), rows, columns).T


def mrope_positions(
    config: Any,
    input_ids: Tensor | Sequence[int],
    image_grid_thw: Grids | None = None,
    video_grid_thw: Grids | None = None,
    *,
    second_per_grid_ts: Tensor | Sequence[float] | None = None,
) -> tuple[Tensor, int]:
    """Each token's time, height and width, as from transformers' `get_rope_index` for Qwen2-VL and its successors.

    Args:
        config: The whole model's, in any form that `RotaryEmbedding.from_config` takes.
        input_ids: One sequence `[T]`, with a placeholder for each token of an image or a video.
        image_grid_thw, video_grid_thw: `[N, 3]`, the frames, rows and columns of patches in each, from the processor.
        second_per_grid_ts: `[videos]`, for Qwen2.5-VL: the seconds from one frame of a grid to the next; 1 by default.

    Returns int64 positions [3, T] on the device of `input_ids`, and `delta`: a token that is generated at index `i`
    has the position `i + delta` on all axes. The work is done on the host.

    >>> positions, delta = mrope_positions({"model_type": "qwen2_vl"}, [7, *[151655] * 4, 8], [[1, 4, 4]])
    >>> positions.tolist(), delta
    ([[0, 1, 1, 1, 1, 3], [0, 1, 1, 2, 2, 3], [0, 1, 2, 1, 2, 3]], -2)
    """
    with opened(config) as whole:
        family = vision_family(whole.get("model_type"))
        model = Placeholders.of(whole, family)
    tokens = _integers("input_ids", input_ids, "[T], one sequence", ())
    images = list(_spans("image_grid_thw", image_grid_thw, model.spatial_merge_size))
    videos = list(_spans("video_grid_thw", video_grid_thw, model.spatial_merge_size))
    if family.time == "seconds":
        seconds = _seconds(second_per_grid_ts, len(videos))
        videos = [video._replace(interval=model.tokens_per_second * seconds[i]) for i, video in enumerate(videos)]
    elif second_per_grid_ts is not None:
        raise InvalidInputError(f"second_per_grid_ts plays no part in {whole['model_type']}'s positions; leave it out")
    if family.time == "timestamps":
        videos = [frame for video in videos for frame in _frames(video, len(tokens))]

    kinds = {model.image_token_id: "image", model.video_token_id: "video"}
    positions, end = _laid_out([kinds.get(token, "text") for token in tokens], deque(images), deque(videos))
    return positions.to(input_ids.device if isinstance(input_ids, Tensor) else "cpu"), end - len(tokens)


def _laid_out(kinds: list[str], images: deque[_Span], videos: deque[_Span]) -> tuple[Tensor, int]:
    """The positions, and the one after the largest. Each run of tokens starts after the largest so far."""
    positions = torch.empty(3, len(kinds), dtype=torch.int64, device="cpu")
    index = start = 0
    for kind, run in groupby(kinds):
        count = len(list(run))
        if kind == "text":
            own = torch.arange(count, device="cpu")
        else:
            found = f"input_ids has {count} {kind} placeholders from index {index} on"
            if not (spans := images if kind == "image" else videos):
                raise InvalidInputError(f"{found}, but {kind}_grid_thw has no grid left for them")
            span = spans.popleft()
            if count != (needed := span.frames * span.rows * span.columns):
                raise InvalidInputError(f"{found}, but {span.source} needs a run of {needed}")
            own = span.positions()
        positions[:, index : index + count] = start + own
        index += count
        start += int(own.max()) + 1
    if unused := images or videos:
        raise InvalidInputError(f"input_ids has no placeholders left for {unused[0].source}")
    return positions, start


def _spans(name: str, grids: Grids | None, merge: int) -> Iterator[_Span]:
    for i, grid in enumerate([] if grids is None else _integers(name, grids, "[N, 3]", (3,))):
        frames, rows, columns = grid
        source = f"{name}[{i}] = {grid}"
        if min(grid) < 1 or rows % merge or columns % merge:
            raise InvalidInputError(f"{source} must be positive, with rows and columns that are multiples of {merge}")
        yield _Span(source, frames, rows // merge, columns // merge)


def _frames(video: _Span, tokens: int) -> Iterator[_Span]:
    if video.frames > tokens:
        raise InvalidInputError(f"{video.source} has more frames than input_ids has tokens")
    return (video._replace(source=f"frame {i} of {video.source}", frames=1) for i in range(video.frames))


def _seconds(given: Tensor | Sequence[float] | None, videos: int) -> Tensor | Sequence[float]:
    """They keep their precision, as in transformers: a last bit can change a position, which is rounded down."""
    if given is None:
        return [1] * videos
    seconds = _tensor("second_per_grid_ts", given)
    if seconds.shape != (videos,) or not ((seconds >= 0) & seconds.isfinite()).all():
        came = quoted(seconds.tolist())
        raise InvalidInputError(f"second_per_grid_ts must hold a duration for each of the {videos} videos, got {came}")
    if not isinstance(given, Tensor):
        return given
    return seconds if seconds.is_floating_point() else seconds.tolist()


def _integers(name: str, given: object, shape: str, row: tuple[int, ...]) -> list[Any]:
    values = _tensor(name, given)
    is_integer = not (values.is_floating_point() or values.is_complex() or values.dtype == torch.bool)
    if values.shape != (0,) and not (is_integer and values.dim() and values.shape[1:] == row):
        raise InvalidInputError(f"{name} must be integers {shape}; got {values.dtype} {list(values.shape)}")
    return values.tolist()


def _tensor(name: str, given: object) -> Tensor:
    try:
        return torch.as_tensor(given, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInputError(f"{name} must be a tensor or a list of numbers: {error}") from None
