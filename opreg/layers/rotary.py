"""RoPE as a module: a table, and calls of the `rope` and `mrope` operators with it."""

from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from opreg.core.dtypes import parse_dtype
from opreg.core.errors import ConfigError, InvalidInputError
from opreg.layers.configs.config_file import opened, text_keys
from opreg.layers.configs.layer_arguments import layer_arguments
from opreg.layers.configs.model_config import ModelConfig
from opreg.layers.configs.vision import tower_of
from opreg.layers.shared_table import SharedTable
from opreg.layers.table import RopeSpec, rule_name
from opreg.runtime import operators
from opreg.runtime.operator import Operator, built_in

_OPERATORS: dict[str, Operator] = {"rope": operators.rope, "mrope": operators.mrope}
_REFERENCES = {name: built_in(name, "reference") for name in _OPERATORS}

Key = TypeVar("Key", Tensor, None)
TABLE = "cos_sin_cache"


class RotaryEmbedding(nn.Module):
    """Rotary position embedding, with vLLM's arguments.

    >>> layer = RotaryEmbedding(head_size=64, rotary_dim=64, max_position=4096, base=10000)
    >>> query, key = layer(torch.arange(5), torch.randn(5, 8 * 64), torch.randn(5, 2 * 64))

    `rope_scaling` is a config's `rope_scaling` or `rope_parameters`. `dtype` is the table's, float32 by
    default, and `.to(dtype)` leaves it alone. `table_length` sets the table's rows and changes no angle.
    `softmax_multiplier` is what attention must multiply its scale by: 1.0, but for YaRN as DeepSeek uses it.
    """

    _operator = "rope"

    def __init__(
        self,
        head_size: int,
        rotary_dim: int,
        max_position: int,
        base: float,
        is_neox_style: bool = True,
        dtype: torch.dtype | None = None,
        *,
        rope_scaling: Mapping[str, Any] | None = None,
        table_length: int | None = None,
    ) -> None:
        super().__init__()
        self._spec = spec = RopeSpec.parse(
            rope_scaling,
            head_size=head_size,
            rotary_dim=rotary_dim,
            max_position=max_position,
            base=base,
            is_neox_style=is_neox_style,
        )
        self.head_size, self.rotary_dim = spec.head_size, spec.rotary_dim
        self.is_neox_style = spec.is_neox_style
        self.sections, self.interleaved = spec.mrope_section, spec.mrope_interleaved
        self.softmax_multiplier = spec.scaling.softmax_multiplier
        if self.sections and self._operator == "rope":
            raise ConfigError(f"mrope_section needs an MRotaryEmbedding, which {type(self).__name__} is not")
        if not self.sections and self._operator == "mrope":
            raise ConfigError(f"{type(self).__name__} needs mrope_section in rope_scaling")
        try:
            dtype = parse_dtype(dtype or torch.float32)
        except ValueError as error:
            raise ConfigError(str(error)) from None
        # Not a buffer: mixed-precision wrappers cast buffers, and loaders refill those on `meta` with noise.
        self._share(SharedTable.of(spec, spec.rows(table_length), dtype, torch.empty(0).device))

    def _share(self, table: SharedTable) -> None:
        """Compiled code reads only `_values`, so a later copy does not make it compile again."""
        self._shared, self._values = table, table.values
        self._is_own = False  # whether a table was handed out or assigned

    @property
    def cos_sin_cache(self) -> Tensor:
        """The table [rows, rotary_dim]. Equal layers share one, but reading this gives the layer a copy of its own."""
        if not torch.compiler.is_compiling() and not self._is_own and (private := self._shared.private()) is not None:
            self._values, self._is_own = private, True
        return self._table()

    @cos_sin_cache.setter
    def cos_sin_cache(self, table: Tensor) -> None:
        self._values, self._is_own = table, True

    def _table(self) -> Tensor:
        table = self._buffers.get(TABLE, self._parameters.get(TABLE))
        return self._values if table is None else table

    @classmethod
    def from_config(
        cls,
        config: Any,
        *,
        layer_type: str | None = None,
        max_position: int | None = None,
        dtype: torch.dtype | None = None,
        table_length: int | None = None,
        head_size: int | None = None,
        rotary_dim: int | None = None,
        base: float | None = None,
        is_neox_style: bool | None = None,
        rope_scaling: Mapping[str, Any] | None = None,
    ) -> "RotaryEmbedding":
        """The RoPE that a model was trained with; an `MRotaryEmbedding` if it has several position axes.

        Args:
            config: A transformers config, a dict, or the path of a config.json or of its folder.
            layer_type: Such as "sliding_attention", for a model whose layers differ; "vision" for its vision tower.
            max_position: The longest sequence to serve. Dynamic NTK and LongRoPE choose their angles by it, and
                without it end at the length up to which the model leaves its angles alone.
            head_size, rotary_dim, base, is_neox_style, rope_scaling: In place of what the config says or leaves open.
        """
        with opened(config) as whole:
            model = tower_of(whole, layer_type) or ModelConfig.of(text_keys(whole))
            arguments = layer_arguments(
                model,
                layer_type,
                max_position,
                table_length=table_length,
                head_size=head_size,
                rotary_dim=rotary_dim,
                base=base,
                is_neox_style=is_neox_style,
                rope_scaling=rope_scaling,
            )
            build = get_rope if cls is RotaryEmbedding else cls
            layer: RotaryEmbedding = build(**arguments, dtype=dtype, table_length=table_length)
            layer.softmax_multiplier = model.softmax_multiplier(layer_type, rope_scaling, layer.softmax_multiplier)
        return layer

    def forward(
        self, positions: Tensor, query: Tensor, key: Key, offsets: Tensor | None = None, *, inplace: bool = False
    ) -> tuple[Tensor, Key]:
        """Rotate `query` and `key` by the angles at `positions + offsets`, on the registry's backend.

        Args:
            positions: `[T]` or `[B, S]`; with MRoPE `[3, T]`, `[3, B, S]`, or `[T]` for text alone.
            query, key: A row for each token, `[..., H * head_size]` or `[..., H, head_size]`; key may be None.
        """
        return self._rotate(_OPERATORS[self._operator], positions, query, key, offsets, inplace)

    def forward_cuda(
        self, positions: Tensor, query: Tensor, key: Key, offsets: Tensor | None = None
    ) -> tuple[Tensor, Key]:
        """vLLM's name for the call in place. It runs on any device."""
        return self._rotate(_OPERATORS[self._operator], positions, query, key, offsets, True)

    def forward_native(
        self, positions: Tensor, query: Tensor, key: Key, offsets: Tensor | None = None
    ) -> tuple[Tensor, Key]:
        """The reference's result, in new tensors."""
        reference = _REFERENCES[self._operator]
        return self._rotate(reference, positions, query, key, offsets, False)

    def _rotate(
        self,
        operator: Callable[..., tuple[Tensor, Key]],
        positions: Tensor,
        query: Tensor,
        key: Key,
        offsets: Tensor | None,
        inplace: bool,
    ) -> tuple[Tensor, Key]:
        if offsets is not None:
            positions = _shifted(positions, offsets)
        table = self._table()
        if table.is_meta and not query.is_meta:  # weights were assigned, not moved
            self._move(query.device)
            table = self._table()
        arguments = (self._operator_positions(positions), query, key, self.head_size, table, self.is_neox_style)
        if self.sections is None:
            return operator(*arguments, inplace=inplace)
        return operator(*arguments, sections=self.sections, interleaved=self.interleaved, inplace=inplace)

    def _operator_positions(self, positions: Tensor) -> Tensor:
        return positions

    def _is_registered(self) -> bool:
        return TABLE in self._buffers or TABLE in self._parameters

    def _shared_on(self, device: torch.device) -> SharedTable:
        values = self._shared.values
        return SharedTable.of(self._spec, len(values), values.dtype, device)

    def _has_computed_values(self) -> bool:
        """Whether the table can be dropped and rebuilt: it is not registered, and nobody has changed it."""
        own, shared = self._values, self._shared.values
        if self._is_registered() or not self._is_own:
            return not self._is_own
        if type(own) is not Tensor or own.is_meta or own.requires_grad or own.dtype != shared.dtype:
            return own is shared and own.is_meta
        return torch.equal(own, self._shared_on(own.device).values)

    def _move(self, device: torch.device) -> None:
        table = self._table()
        if table.device == device or isinstance(table, nn.Parameter):
            return
        if self._has_computed_values():
            self._share(self._shared_on(device))
        else:
            self.cos_sin_cache = table.to(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to`, `.cuda` and `.to_empty` to their device, keeping the table's dtype and values."""
        table = self._table()
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        device = fn(table.new_empty(0)).device
        if TABLE in self._buffers:
            if table is self._shared.values and table.is_meta:
                table = self._shared_on(device).values.clone()
            elif table.is_meta:  # it has no values to keep
                return self
            self._buffers[TABLE] = table
        self._move(device)
        return self

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Let a buffer take the table's place. torch would refuse, since the attribute exists."""
        if name == TABLE and isinstance(tensor, Tensor) and name not in self._parameters:
            self._buffers[TABLE], self._values, self._is_own = tensor, self._shared.values, True
        super().register_buffer(name, tensor, persistent)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == TABLE and isinstance(param, nn.Parameter) and name not in self._buffers:
            self._parameters[TABLE] = param
            self._values, self._is_own = self._shared.values, True
        super().register_parameter(name, param)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the table that can be rebuilt. One element stands in, so that `map_location` still moves it."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        values, table = self._shared.values, self._table()
        del state["_values"], state["_is_own"]
        state["_shared"] = values.new_zeros(1, device=table.device).expand(len(values))
        if not self._is_registered():
            state[TABLE] = state["_shared"] if self._has_computed_values() else table
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        stand_in, table = state["_shared"], state.get(TABLE)
        super().__setstate__({key: value for key, value in state.items() if key != TABLE})  # type: ignore[no-untyped-call]
        device = state["_shared"].device if table is stand_in else torch.device("meta")
        self._share(SharedTable.of(self._spec, len(stand_in), stand_in.dtype, device))
        self._is_own = table is not stand_in
        if self._is_own and table is not None:  # a registered one is not among the attributes
            self._values = table
        if "softmax_multiplier" not in state:  # 0.1.0 saved neither it nor the model's family
            # Ministral 3 has DeepSeek's keys, but not its scale. No latent attention rotates a head as wide as its.
            is_latent = self.head_size <= 64 or not self.is_neox_style
            self.softmax_multiplier = self._spec.scaling.softmax_multiplier if is_latent else 1.0

    def extra_repr(self) -> str:
        return self._spec.summary()


class MRotaryEmbedding(RotaryEmbedding):
    """RoPE over time, height and width, as in Qwen2-VL.

    `rope_scaling` holds `mrope_section` and, if the axes take turns, `mrope_interleaved`.
    """

    _operator = "mrope"


class AxialRotaryEmbedding(MRotaryEmbedding):
    """RoPE over a patch's row and column, as in Qwen2-VL's vision tower. Positions are [2, T] or [2, B, S]."""

    def _operator_positions(self, positions: Tensor) -> Tensor:
        if not isinstance(positions, Tensor) or positions.dim() < 2 or len(positions) != 2:
            came = list(positions.shape) if isinstance(positions, Tensor) else type(positions).__name__
            raise InvalidInputError(f"positions must be [2, T] or [2, B, S], each patch's row and column; got {came}")
        return torch.cat([positions[:1], positions])  # `mrope` takes a time too, which has no frequencies here


def get_rope(
    head_size: int,
    *,
    rotary_dim: int,
    max_position: int,
    base: float,
    is_neox_style: bool = True,
    rope_scaling: Mapping[str, Any] | None = None,
    dtype: torch.dtype | None = None,
    table_length: int | None = None,
) -> RotaryEmbedding:
    """A `RotaryEmbedding` or, if `rope_scaling` has an `mrope_section` or is "axial", an `MRotaryEmbedding`."""
    keys = rope_scaling if isinstance(rope_scaling, Mapping) else {}
    kind = RotaryEmbedding if keys.get("mrope_section") is None else MRotaryEmbedding
    return (AxialRotaryEmbedding if rule_name(keys) == "axial" else kind)(
        head_size,
        rotary_dim,
        max_position,
        base,
        is_neox_style,
        dtype,
        rope_scaling=rope_scaling,
        table_length=table_length,
    )


def _shifted(positions: Tensor, offsets: Tensor) -> Tensor:
    if not isinstance(offsets, Tensor) or not isinstance(positions, Tensor):
        kinds = f"{type(positions).__name__} and {type(offsets).__name__}"
        raise InvalidInputError(f"positions and offsets must be tensors, got {kinds}")
    fits = offsets.dim() <= positions.dim()
    for dim in range(-offsets.dim(), 0):
        fits = fits and (offsets.shape[dim] == 1 or offsets.shape[dim] == positions.shape[dim])
    if not fits or offsets.is_floating_point() or offsets.device != positions.device:
        raise InvalidInputError(
            f"offsets must be integers on {positions.device} that broadcast to {list(positions.shape)}, "
            f"like positions; got {offsets.dtype} {list(offsets.shape)} on {offsets.device}"
        )
    return positions + offsets
