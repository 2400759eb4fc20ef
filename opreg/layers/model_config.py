"""Reading a model's config, under today's key names and older ones."""

import json
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from opreg.core.errors import ConfigError, unknown
from opreg.layers.families import Family, family_of
from opreg.layers.fields import Count, Positive, Real, validated
from opreg.layers.table import rule_name

LARGEST_FILE = 2**24  # bytes
FULL, SLIDING = "full_attention", "sliding_attention"
TEXT_PARTS = ("thinker_config", "text_config", "llm_config", "language_config")
INHERITED = ("model_type", "dtype", "torch_dtype")  # by a text part from the whole
OLDER_NAMES = {
    "hidden_size": ("n_embd",),
    "num_attention_heads": ("n_head",),
    "max_position_embeddings": ("n_positions",),
    "rope_theta": ("rotary_emb_base", "global_rope_theta"),
    "rope_local_base_freq": ("local_rope_theta",),
    "partial_rotary_factor": ("rotary_pct",),
}

Parameters = dict[str, Any]


def _lowered(keys: object) -> Any:
    """A table's keys in lower case, without those whose value is null."""
    if not isinstance(keys, Mapping):
        return keys
    plain: Parameters = {}
    for key, value in keys.items():
        if value is not None and plain.setdefault(str(key).lower(), value) is not value:
            raise ConfigError(f"the key {str(key).lower()!r} is given twice, in different letter case")
    return plain


Table = Annotated[Parameters, BeforeValidator(_lowered)]


class ModelConfig(BaseModel):
    """The keys of a text model that concern its attention."""

    model_type: str = ""
    hidden_size: Count | None = None
    num_attention_heads: Count | None = None
    head_dim: Count | None = None
    global_head_dim: Count | None = None
    qk_rope_head_dim: Count | None = None
    max_position_embeddings: Count | None = None
    original_max_position_embeddings: Count | None = None
    rope_theta: Real = 10000.0
    rope_local_base_freq: Real | None = None
    layer_rope_theta: list[Real] = []
    rope_scaling: Table = {}
    rope_parameters: Table = {}
    partial_rotary_factor: Annotated[Positive, Field(le=1)] | None = None
    rotary_dim: Count | None = None
    rope_interleave: bool = True
    mrope_section: list[int] | None = None
    layer_types: list[str] = []
    per_layer_config: dict[int, Table] = {}
    alibi: bool = False
    position_embedding_type: str = "rope"

    @classmethod
    def of(cls, keys: Parameters) -> "ModelConfig":
        model = validated(cls, keys)
        if model.family.refusal:
            raise ConfigError(f"model_type {model.model_type!r} is not supported: it {model.family.refusal}")
        if model.alibi or not model.position_embedding_type.lower().startswith(("rope", "rotary")):
            key = "alibi" if model.alibi else "position_embedding_type"
            raise ConfigError(f"{key} is {getattr(model, key)!r}, so the model has no RoPE")
        return model

    @property
    def family(self) -> Family:
        return family_of(self.model_type)

    @property
    def pairing(self) -> str:
        """One of "neox", "gptj" and "deepseek"."""
        pairing = self.family.pairing or ("deepseek" if self.qk_rope_head_dim else "neox")
        return "neox" if pairing == "deepseek" and not self.rope_interleave else pairing

    def warn_if_unknown(self, assumed: str) -> None:
        if self.family.pairing is None:
            unknown_type = f"opreg does not know model_type {self.model_type!r}"
            warnings.warn(f"{unknown_type}, and assumes {assumed}. Check that against the model's code.", stacklevel=3)

    def tables(self) -> dict[str | None, Parameters]:
        """The RoPE parameters of each layer type or, if all layers share them, of None."""
        given, traits = self.rope_scaling or self.rope_parameters, self.family.traits
        if not given and "needs_rope_parameters" in traits:
            raise ConfigError(f"rope_parameters is missing, which model_type {self.model_type!r} needs")
        if any(isinstance(value, Mapping) for value in given.values()):
            return {name: _lowered(table) for name, table in given.items() if isinstance(table, Mapping)}
        if traits & {"scales_full_attention_alone", "scales_both_attentions"}:
            return {FULL: given, SLIDING: given if "scales_both_attentions" in traits else {}}
        return {None: given}

    def layer_arguments(self, layer_type: str | None, max_position: int | None) -> Parameters:
        """Those of `get_rope`."""
        keys = dict(self._table(layer_type))
        rule, traits = rule_name(keys), self.family.traits
        if rule == "yarn" and "calls_longrope_yarn" in traits:
            rule = keys["rope_type"] = "longrope"
        if self.original_max_position_embeddings and rule in ("llama3", "yarn", "longrope"):
            keys["original_max_position_embeddings"] = self.original_max_position_embeddings
        if not (length := self.max_position_embeddings or max_position):
            raise ConfigError("max_position_embeddings is missing; pass max_position")
        keys["max_position_embeddings"] = length
        if self.mrope_section:
            keys.setdefault("mrope_section", self.mrope_section)
            keys.pop("interleaved", None)  # Qwen3-Omni says it twice
            _agree(keys, "mrope_interleaved", "interleaves_axes" in traits, self.model_type)
        head_size = self._head_size(layer_type)
        share = None if rule == "proportional" else keys.pop("partial_rotary_factor", self.partial_rotary_factor)
        return {
            "head_size": head_size,
            "rotary_dim": self._rotary_dim(head_size, share),
            "max_position": length if max_position is None else max_position,
            "base": self._base(keys.pop("rope_theta", None), layer_type),
            "is_neox_style": self.pairing == "neox",
            "rope_scaling": keys,
        }

    def _table(self, layer_type: str | None) -> Parameters:
        tables = self.tables()
        known = [name for name in tables if name] or self.layer_types
        if layer_type is not None and known and layer_type not in known:
            raise ConfigError(unknown("layer_type", layer_type, set(known)))
        if layer_type is None and len(tables) > 1:
            raise ConfigError(f"its layers have different RoPEs; choose a layer_type from {', '.join(known)}")
        return tables.get(layer_type, next(iter(tables.values())))

    def _base(self, given: object, layer_type: str | None) -> object:
        if len(bases := set(self.layer_rope_theta) - {0}) > 1:
            raise ConfigError("layer_rope_theta gives layers different bases, which is not supported")
        if bases or given is not None:
            return bases.pop() if bases else given
        is_local = layer_type == SLIDING and self.rope_local_base_freq is not None
        return self.rope_local_base_freq if is_local else self.rope_theta

    def _head_size(self, layer_type: str | None) -> int:
        """With latent attention, only the part of a head that is rotated."""
        layers = (index for index, name in enumerate(self.layer_types) if name == layer_type)
        own = validated(ModelConfig, self.per_layer_config.get(next(layers, -1), {})).head_dim
        if layer_type == FULL and not self.per_layer_config:
            own = self.global_head_dim
        if size := self.qk_rope_head_dim or own or self.head_dim:
            return size
        if not (self.hidden_size and self.num_attention_heads):
            raise ConfigError("head_dim is missing, and so is hidden_size or num_attention_heads")
        return self.hidden_size // self.num_attention_heads

    def _rotary_dim(self, head_size: int, share: object) -> int:
        family = self.family
        share = validated(ModelConfig, {"partial_rotary_factor": share}).partial_rotary_factor or 1
        if self.qk_rope_head_dim:
            return head_size
        if self.rotary_dim and ("reads_rotary_dim" in family.traits or not family.pairing):
            return self.rotary_dim
        if share != 1 and family.pairing and "reads_partial_rotary_factor" not in family.traits:
            raise ConfigError(f"partial_rotary_factor is {share}, but model_type {family.name!r} ignores it")
        if self.rotary_dim not in (None, lanes := int(head_size * share)):
            raise ConfigError(f"rotary_dim is {self.rotary_dim}, but partial_rotary_factor gives {lanes}")
        return lanes


def _agree(keys: Parameters, key: str, implied: object, model_type: str) -> None:
    if keys.setdefault(key, implied) != implied:
        raise ConfigError(f"{key} is {keys[key]!r}, but model_type {model_type!r} always has {implied!r}")


@contextmanager
def reading(config: Any) -> Iterator[Parameters]:
    """The text model's keys, from a transformers config, a dict, or the path of a config.json or its folder.

    A ConfigError raised meanwhile is given the file's name.
    """
    is_path = isinstance(config, (str, os.PathLike))
    try:
        keys = _read(Path(config)) if is_path else config.to_dict() if hasattr(config, "to_dict") else config
        if not isinstance(keys, Mapping):
            raise ConfigError(f"a model's config must be a table of keys, not of type {type(keys).__name__}")
        yield _text_keys(_lowered(keys))
    except ConfigError as error:
        raise ConfigError(f"{config if is_path else 'model config'}: {error}") from None


def _read(path: Path) -> object:
    try:
        path = path.expanduser()
        with (path / "config.json" if path.is_dir() else path).open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
        if len(content) > LARGEST_FILE:
            raise ConfigError(f"a config may have at most {LARGEST_FILE} bytes")
        return json.loads(content)
    except OSError as error:
        raise ConfigError(f"cannot read config.json: {error.strerror}" if path.is_dir() else error.strerror) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"not valid JSON: {error}") from None


def _text_keys(keys: Parameters) -> Parameters:
    for part in TEXT_PARTS:
        if isinstance(keys.get(part), Mapping):
            keys = {key: keys[key] for key in INHERITED if key in keys} | _lowered(keys[part])
    for name, older_names in OLDER_NAMES.items():
        for older in keys.keys() & older_names:
            if keys.setdefault(name, keys[older]) != keys[older]:
                raise ConfigError(f"{name} is {keys[name]!r}, but its older name {older} has {keys[older]!r}")
    model_type = str(keys.get("model_type", "")).strip().lower()
    return family_of(model_type).defaults | keys | {"model_type": model_type}
