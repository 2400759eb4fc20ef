"""From the keys of a text model to the arguments of its RoPE layer."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from opreg.core.errors import ConfigError, quoted, unknown
from opreg.layers import doubts
from opreg.layers.config_file import BESIDE_THE_RULE, opened, text_keys
from opreg.layers.families import FULL, SLIDING, Family, family_of
from opreg.layers.fields import Count, Keys, Positive, Real, Whole, is_nested, stated, validated
from opreg.layers.model_rule import rule_of
from opreg.layers.scaling import Yarn
from opreg.layers.table import rule_name

log = logging.getLogger("opreg")


@contextmanager
def reading(config: Any) -> Iterator[Keys]:
    """`opened`, for the text model's keys alone."""
    with opened(config) as whole:
        yield text_keys(whole)


class Overrides(BaseModel):
    """Arguments that the caller gives in place of what the config says."""

    head_size: Count | None = None
    rotary_dim: Count | None = None
    max_position: Count | None = None
    base: Real | None = None
    is_neox_style: bool | None = None
    rope_scaling: Keys | None = None


class _SoftmaxScaling(BaseModel):
    """The keys by which latent attention changes its softmax scale, under any rule but the default."""

    factor: Positive = 1
    mscale_all_dim: Annotated[Real, Field(ge=0)] = 0


class ModelConfig(BaseModel):
    """The keys of a text model that concern its RoPE."""

    model_type: str = ""
    hidden_size: Count | None = None
    num_attention_heads: Count | None = None
    num_hidden_layers: Any = None
    head_dim: Count | None = None
    global_head_dim: Count | None = None
    qk_rope_head_dim: Whole | None = None
    max_position_embeddings: Count | None = None
    original_max_position_embeddings: Count | None = None
    rope_theta: Real = 10000.0
    rope_local_base_freq: Real | None = None
    layer_rope_theta: list[Real] = []
    rope_scaling: Keys = {}
    rope_parameters: Keys = {}
    rope_scaling_layers: list[int] | None = None
    partial_rotary_factor: Annotated[Positive, Field(le=1)] | None = None
    rotary_dim: Count | None = None
    rope_interleave: bool = True
    mrope_section: list[int] | None = None
    layer_types: list[str] = []
    per_layer_config: dict[int, Keys] = {}
    alibi: bool = False
    use_mem_rope: bool = True
    position_embedding_type: str = "rope"

    # These are in no file. `text_keys` and `of` set them.
    own_pairing: Literal["neox", "gptj"] | None = None  # of a model whose code is not transformers'
    unscaled_length: Count | None = None  # beyond it, that code raises the base by a rule of its own
    stated_layer_types: list[str] = []  # as in the file: transformers fills in and renames layer_types
    unread: Keys = {}  # an unknown family's other keys

    @classmethod
    def of(cls, keys: Keys) -> "ModelConfig":
        family = family_of("" if keys.get("own_pairing") else keys["model_type"])
        if family.refusal:
            raise ConfigError(f"model_type {family.name!r} is not supported: it {family.refusal}")
        read = {key: value for key, value in keys.items() if key not in family.ignored_keys}
        unread = {key: value for key, value in keys.items() if key not in cls.model_fields or key == "rope_interleave"}
        model = validated(cls, read | {"unread": {} if family.pairing else unread})
        model._check_it_has_rope()
        return model

    def _check_it_has_rope(self) -> None:
        if self.position_embedding_type == self.family.defaults.get("position_embedding_type"):
            raise ConfigError(f"model_type {self.model_type!r} has no RoPE unless position_embedding_type says so")
        denials = {
            "alibi": self.alibi,
            "use_mem_rope": not self.use_mem_rope,
            "qk_rope_head_dim": self.qk_rope_head_dim == 0,
            "position_embedding_type": not self.position_embedding_type.lower().startswith(("rope", "rotary")),
        }
        for key in filter(denials.get, denials):
            raise ConfigError(f"{key} is {quoted(getattr(self, key))}, so the model has no RoPE")
        if "null_base_is_no_rope" in self.family.traits and self.rope_parameters.get("rope_theta", 1) is None:
            raise ConfigError("rope_theta is null, so the model has no RoPE")
        doubts.check_it_has_rope(self.unread)

    @property
    def family(self) -> Family:
        return family_of("" if self.own_pairing else self.model_type)

    @property
    def pairing(self) -> str:
        """One of "neox", "gptj" and "deepseek"."""
        pairing = self.own_pairing or self.family.pairing or ("deepseek" if self.qk_rope_head_dim else "neox")
        return "neox" if pairing == "deepseek" and not self.rope_interleave else pairing

    def warn_if_unknown(self, assumed: str) -> None:
        if not family_of(self.model_type).pairing:
            unknown_type = f"opreg does not know model_type {quoted(self.model_type)}"
            warnings.warn(f"{unknown_type}, and assumes {assumed}. Check that against the model's code.", stacklevel=3)

    def tables(self) -> dict[str | None, Keys]:
        """The RoPE parameters of each layer type that has a RoPE or, if all layers share them, of None."""
        given, family = self.rope_scaling or self.rope_parameters, self.family
        if not given and "needs_rope_parameters" in family.traits:
            raise ConfigError(f"rope_parameters is missing, which model_type {self.model_type!r} needs")
        if is_nested(given):
            return {name: stated(table) for name, table in given.items() if isinstance(table, Mapping)}
        if family.scaled_layer_types:
            return {name: stated(given) if name in family.scaled_layer_types else {} for name in (FULL, SLIDING)}
        return {None: stated(given)}

    def layer_arguments(self, layer_type: str | None, max_position: int | None, **overrides: Any) -> Keys:
        """Those of `get_rope`."""
        own = validated(Overrides, overrides | {"max_position": max_position})
        table = self._table(layer_type)
        max_position = own.max_position or self.unscaled_length or self.max_position_embeddings
        if max_position is None:
            raise ConfigError("max_position_embeddings is missing; pass max_position")
        if own.rope_scaling is None:
            self._check_one_rule_serves(table, max_position)
            keys = self._rule(table, max_position)
        else:
            keys = {key: table[key] for key in BESIDE_THE_RULE if key in table} | stated(own.rope_scaling)
            keys["rope_type"] = rule_name(keys)
        # With no max_position, dynamic NTK serves its whole stretched length, as under vLLM's arguments.
        if self.max_position_embeddings and (own.max_position or keys["rope_type"] != "dynamic"):
            keys.setdefault("max_position_embeddings", self.max_position_embeddings)

        head_size = own.head_size or self._head_size(layer_type)
        is_proportional = keys["rope_type"] == "proportional"
        share = None if is_proportional else keys.pop("partial_rotary_factor", self.partial_rotary_factor)
        rotary_dim = own.rotary_dim or self._rotary_dim(head_size, share, keys["rope_type"])
        base = keys.pop("rope_theta", None)
        arguments = {
            "head_size": head_size,
            "rotary_dim": rotary_dim,
            "max_position": max_position,
            "base": self._base(base, layer_type) if own.base is None else own.base,
            "is_neox_style": self.pairing == "neox" if own.is_neox_style is None else own.is_neox_style,
            "rope_scaling": keys | self._axes(keys, rotary_dim // 2),
        }
        doubts.check_guess(self.unread, arguments, own.model_fields_set)
        return arguments

    def softmax_multiplier(self, layer_type: str | None, rope_scaling: Mapping[str, Any] | None, own: float) -> float:
        """What the model's attention multiplies its softmax scale by. `own` is the layer's, by its rule alone."""
        if not ("scales_softmax" in self.family.traits if self.family.pairing else self.qk_rope_head_dim):
            return 1.0
        table = self._table(layer_type)
        if rope_scaling is not None or rule_name(table) in ("default", "yarn", "deepseek_yarn"):
            return own
        keys = validated(_SoftmaxScaling, table)
        return Yarn(max_position_embeddings=1, **dict(keys)).softmax_multiplier

    def _rule(self, table: Keys, max_position: int) -> Keys:
        return rule_of(table, self.family, self._original_length(), max_position)

    def _table(self, layer_type: str | None) -> Keys:
        tables = self.tables()
        named = sorted(name for name in tables if name)
        if layer_type is None:
            if len(tables) > 1:
                raise ConfigError(f"its layers have different RoPEs; choose a layer_type from {', '.join(named)}")
        elif named and layer_type not in named and layer_type in self.layer_types:
            raise ConfigError(f"its layers of type {quoted(layer_type)} have no RoPE")
        else:
            known = named or (self.stated_layer_types and self.stated_layer_types + self.layer_types)
            if known and layer_type not in known:
                raise ConfigError(unknown("layer_type", layer_type, set(known)))
        table = tables[layer_type] if named and layer_type else next(iter(tables.values()))
        if named and self.family.pairing:  # transformers looks for this key beside the tables, and never finds it
            table.pop("truncate", None)
        return table

    def _check_one_rule_serves(self, table: Keys, max_position: int) -> None:
        if self.unscaled_length and max_position > self.unscaled_length:
            raise ConfigError(
                f"beyond {self.unscaled_length} positions, this model's code changes the base with the length. "
                "Pass a max_position within that, or the rope_scaling to use ({} for none)"
            )
        scaled = self.rope_scaling_layers
        if scaled is not None and len(scaled) != self.num_hidden_layers and rule_name(table) != "default":
            raise ConfigError(
                "rope_scaling_layers scales only some layers. Pass rope_scaling: the config's for those, else {}"
            )

    def _original_length(self) -> int | None:
        """transformers lets the key at the top outrank the one in a table, if all layers share that table."""
        return self.original_max_position_embeddings if None in self.tables() or not self.family.pairing else None

    def _base(self, given: object, layer_type: str | None) -> object:
        if len(bases := set(self.layer_rope_theta) - {0}) > 1:
            raise ConfigError("layer_rope_theta gives layers different bases; pass the layer's own as base")
        if bases or given is not None:
            return bases.pop() if bases else given
        is_local = layer_type == SLIDING and self.rope_local_base_freq is not None
        return self.rope_local_base_freq if is_local else self.rope_theta

    def _head_size(self, layer_type: str | None) -> int:
        """With latent attention, only the part of a head that is rotated."""
        layers = (index for index, name in enumerate(self.layer_types) if name == layer_type)
        own = validated(ModelConfig, self.per_layer_config.get(next(layers, -1), {}))
        widened = self.global_head_dim if layer_type == FULL else None
        if size := own.qk_rope_head_dim or self.qk_rope_head_dim or own.head_dim or widened or self.head_dim:
            return size
        if not (self.hidden_size and self.num_attention_heads):
            raise ConfigError("head_dim is missing, and so is hidden_size or num_attention_heads; pass head_size")
        if self.hidden_size < self.num_attention_heads:
            raise ConfigError(f"hidden_size is {self.hidden_size}, less than num_attention_heads")
        return self.hidden_size // self.num_attention_heads

    def _rotary_dim(self, head_size: int, share: object, rule: str) -> int:
        family = self.family
        share = validated(ModelConfig, {"partial_rotary_factor": share}).partial_rotary_factor or 1
        if self.qk_rope_head_dim:
            return head_size
        if self.rotary_dim and ("reads_rotary_dim" in family.traits or not family.pairing):
            return self.rotary_dim
        if share != 1 and family.pairing and "reads_partial_rotary_factor" not in family.traits:
            ignored = f"partial_rotary_factor is {share}, but model_type {family.name!r} ignores it"
            if rule != "default":  # transformers' scaling rules do read it, and their table then fits no head
                raise ConfigError(f"{ignored}; pass rotary_dim")
            log.warning("%s", ignored)
            share = 1
        if self.rotary_dim not in (None, rotary_dim := int(head_size * share)):
            log.warning("rotary_dim is %d, but model_type %r ignores it", self.rotary_dim, family.name)
        return rotary_dim

    def _axes(self, keys: Keys, pairs: int) -> Keys:
        """MRoPE's keys, for a family whose code fixes how the axes are laid out."""
        if not self.mrope_section:
            return {}
        sections = keys.get("mrope_section", self.mrope_section)
        if "interleaves_axes" not in self.family.traits:
            interleaved = None if self.family.pairing else keys.get("mrope_interleaved")
            return {"mrope_section": sections, "mrope_interleaved": interleaved}
        sections = validated(ModelConfig, {"mrope_section": sections}).mrope_section or []
        if len(sections) == 3 and sum(sections) != pairs:  # transformers gives time whatever pairs are left
            height, width = (len(range(pairs)[axis : 3 * sections[axis] : 3]) for axis in (1, 2))
            sections = [pairs - height - width, height, width]
        return {"mrope_section": sections, "mrope_interleaved": True}
