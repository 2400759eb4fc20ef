"""From the keys of a text model to the arguments of its RoPE layer."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from opreg.core.errors import ConfigError, quoted, unknown
from opreg.layers.configs import unread_keys
from opreg.layers.configs.config_file import BESIDE_THE_RULE
from opreg.layers.configs.families import FULL, SLIDING, Family, family_of
from opreg.layers.configs.model_rule import rule_of
from opreg.layers.configs.per_layer import with_lists_by_layer
from opreg.layers.configs.stated_values import ORIGINAL_LENGTH
from opreg.layers.fields import Count, Keys, NoRopeError, Positive, Real, is_nested, stated, validated
from opreg.layers.scaling import Yarn
from opreg.layers.table import rule_name

log = logging.getLogger("opreg")

USUAL_TYPES = [FULL, SLIDING, "chunked_attention", "hybrid"]  # of layers, for a file that names none


class Overrides(BaseModel):
    """Arguments that the caller gives in place of what the config says."""

    head_size: Count | None = None
    rotary_dim: Count | None = None
    max_position: Count | None = None
    base: Real | None = None
    is_neox_style: bool | None = None
    rope_scaling: Keys | None = None
    table_length: Count | None = None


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
    qk_rope_head_dim: Count | None = None
    max_position_embeddings: Count | None = None
    original_max_position_embeddings: Count | None = None
    rope_theta: Real = 10000.0
    rope_local_base_freq: Real | None = None
    rope_scaling: Keys = {}
    rope_parameters: Keys = {}
    rope_scaling_layers: list[int] | None = None
    partial_rotary_factor: Annotated[Positive, Field(le=1)] | None = None
    rotary_dim: Count | None = None
    rope_interleave: bool = True
    mrope_section: list[int] | None = None
    layer_types: list[str] = []
    mlp_layer_types: list[str] = []
    per_layer_config: dict[int, Keys] = {}
    alibi: bool = False
    use_mem_rope: bool = True
    position_embedding_type: str = "rope"

    # These are in no file. `text_keys` and `of` set them.
    has_rope: bool = True  # False if transformers' class of the config knows of none
    may_have_own_code: bool = False  # only `architectures` names the family, or `auto_map` names another class
    own_pairing: Literal["neox", "gptj"] | None = None  # of a model whose code is not transformers'
    unscaled_length: Count | None = None  # beyond it, that code raises the base by a rule of its own
    stated_layer_types: list[str] = []  # as in the file: transformers fills in and renames layer_types
    unread: Keys = {}  # an unknown family's other keys
    unsettled: dict[str, str] = {}  # why the file leaves an argument of `from_config` open

    @classmethod
    def of(cls, keys: Keys) -> "ModelConfig":
        family = family_of("" if keys.get("own_pairing") else keys["model_type"])
        if family.refusal:
            raise ConfigError(f"model_type {family.name!r} is not supported: it {family.refusal}")
        if "layer_bases_are_switches" in family.traits:
            keys = keys | {"no_rope_layers": keys.get("layer_rope_theta"), "layer_rope_theta": None}
        read = with_lists_by_layer({key: value for key, value in keys.items() if key not in family.ignored_keys})
        unread = {key: value for key, value in read.items() if key not in cls.model_fields}
        if not family.pairing:
            unread |= stated({"rope_interleave": keys.get("rope_interleave")})
        elif keys.get("may_have_own_code"):
            unread |= {key: keys[key] for key in family.ignored_keys if key in keys}
        else:
            unread = {}
        if read.get("qk_rope_head_dim") == 0:  # head_dim may then be 0 too
            raise NoRopeError("qk_rope_head_dim is 0, so the model has no RoPE")
        model = validated(cls, read | {"unread": unread})
        model._check_it_has_rope()
        return model

    def _check_it_has_rope(self) -> None:
        if not self.has_rope:
            raise NoRopeError(f"model_type {self.model_type!r} has no RoPE")
        if self.position_embedding_type == self.family.defaults.get("position_embedding_type"):
            raise NoRopeError(f"model_type {self.model_type!r} has no RoPE unless position_embedding_type says so")
        denials = {
            "alibi": self.alibi,
            "use_mem_rope": not self.use_mem_rope,
            "position_embedding_type": not self.position_embedding_type.lower().startswith(("rope", "rotary")),
        }
        for key in filter(denials.get, denials):
            raise NoRopeError(f"{key} is {quoted(getattr(self, key))}, so the model has no RoPE")
        if "null_base_is_no_rope" in self.family.traits and self.rope_parameters.get("rope_theta", 1) is None:
            raise NoRopeError("rope_theta is null, so the model has no RoPE")
        unread_keys.check_it_has_rope(self.unread)

    @property
    def family(self) -> Family:
        return family_of("" if self.own_pairing else self.model_type)

    @property
    def pairing(self) -> str:
        """One of "neox", "gptj" and "deepseek"."""
        pairing = self.own_pairing or self.family.pairing or ("deepseek" if self.qk_rope_head_dim else "neox")
        return "neox" if pairing == "deepseek" and not self.rope_interleave else pairing

    @property
    def is_known(self) -> bool:
        return bool(self.own_pairing or self.family.pairing)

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

    def arguments_of(self, kind: str | None, layer: Keys, own: Overrides) -> Keys:
        """Those of `get_rope` for a layer of this type, with these keys of its own. They may hold guesses."""
        config = validated(type(self), dict(self) | ({"global_head_dim": None} if "head_dim" in layer else {}) | layer)
        table = config.table(None if None in config.tables() else kind)
        return config._arguments(kind, table | {key: layer[key] for key in BESIDE_THE_RULE if key in layer}, own)

    def _arguments(self, kind: str | None, table: Keys, own: Overrides) -> Keys:
        max_position = own.max_position or self._default_length(table, own.rope_scaling)
        if own.rope_scaling is None:
            self._check_one_rule_serves(table, max(max_position, own.table_length or 0))
            keys = self._rule(table, max_position)
        else:
            keys = {key: table[key] for key in BESIDE_THE_RULE if key in table} | stated(own.rope_scaling)
            keys["rope_type"] = rule_name(keys)
        if self.max_position_embeddings:
            keys.setdefault("max_position_embeddings", self.max_position_embeddings)

        head_size = own.head_size or self._head_size(kind)
        is_proportional = keys["rope_type"] == "proportional"
        share = None if is_proportional else keys.pop("partial_rotary_factor", self.partial_rotary_factor)
        rotary_dim = own.rotary_dim or self._rotary_dim(head_size, share, keys["rope_type"])
        base = keys.pop("rope_theta", self._base(kind))
        return {
            "head_size": head_size,
            "rotary_dim": rotary_dim,
            "max_position": max_position,
            "base": base if own.base is None else own.base,
            "is_neox_style": self.pairing == "neox" if own.is_neox_style is None else own.is_neox_style,
            "rope_scaling": keys | self._axes(keys, rotary_dim // 2),
        }

    def _default_length(self, table: Keys, override: Keys | None) -> int:
        """The longest sequence for which the model has the angles of a short one."""
        length = self.unscaled_length or self.max_position_embeddings
        if length is None:
            raise ConfigError("max_position_embeddings is missing; pass max_position")
        rule = self._rule(table, 1) if override is None and "long_factor" in table else override or {}
        key = {"longrope": ORIGINAL_LENGTH, "dynamic": "max_position_embeddings"}.get(rule_name(rule))
        return min(length, getattr(validated(ModelConfig, {key: rule.get(key)}), key) or length) if key else length

    def softmax_multiplier(self, layer_type: str | None, rope_scaling: Mapping[str, Any] | None, own: float) -> float:
        """What the model's attention multiplies its softmax scale by. `own` is the layer's, by its rule alone."""
        if not ("scales_softmax" in self.family.traits if self.family.pairing else self.qk_rope_head_dim):
            return 1.0
        table = self.table(layer_type)
        if rope_scaling is not None or rule_name(table) in ("default", "yarn", "deepseek_yarn"):
            return own
        keys = validated(_SoftmaxScaling, table)
        return Yarn(max_position_embeddings=1, **dict(keys)).softmax_multiplier

    def _rule(self, table: Keys, max_position: int) -> Keys:
        return rule_of(table, self.family, self._original_length(), max_position)

    def table(self, layer_type: str | None) -> Keys:
        tables = self.tables()
        named = sorted(name for name in tables if name)
        if layer_type is None:
            if len(tables) > 1:
                raise ConfigError(f"its layers have different RoPEs; choose a layer_type from {', '.join(named)}")
        elif named and layer_type not in named and layer_type in self.layer_types:
            raise NoRopeError(f"its layers of type {quoted(layer_type)} have no RoPE")
        else:
            known = named or (self.stated_layer_types or USUAL_TYPES) + self.layer_types
            if layer_type not in known:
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

    def _base(self, layer_type: str | None) -> float | None:
        is_local = layer_type == SLIDING and self.rope_local_base_freq is not None
        return self.rope_local_base_freq if is_local else self.rope_theta

    def _head_size(self, layer_type: str | None) -> int:
        """With latent attention, only the part of a head that is rotated."""
        widened = self.global_head_dim if layer_type == FULL else None
        if size := self.qk_rope_head_dim or widened or self.head_dim:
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
            # transformers' scaling rules do read it, and their table then fits no head.
            if rule != "default" or self.may_have_own_code:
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
