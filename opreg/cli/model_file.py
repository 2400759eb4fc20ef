"""From a config.json to a model's workloads, layer by layer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from opreg.cli.calls import Model, Unserved
from opreg.cli.skeleton import Skeleton, skeleton_of
from opreg.core.errors import ConfigError
from opreg.layers.configs.config_file import opened, parsed_text, text_keys
from opreg.layers.configs.families import FULL, SLIDING, family_of
from opreg.layers.configs.layer_arguments import WITHOUT_ATTENTION, is_rotated, open_questions
from opreg.layers.configs.model_config import ModelConfig, Overrides
from opreg.layers.configs.per_layer import with_lists_by_layer
from opreg.layers.fields import Count, Keys, NoRopeError, Positive, Whole, stated, validated
from opreg.layers.table import RopeSpec
from opreg.ops.workload import Recurrence, Workload

# By opreg's names and transformers'.
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu"} | dict.fromkeys(
    ("gelu_tanh", "gelu_pytorch_tanh", "gelu_new"), "gelu_tanh"
)
RECURRENT = "opreg has no operator for recurrent layers (such as Mamba) or convolutions, other than the delta rule's"
SPARSE = "opreg has no operator for sparse attention, over keys that an indexer selects or compresses"
# How layer types and, where there are none, other keys show such layers.
RECURRENT_TYPE = re.compile("linear|mamba|conv|recurrent|hybrid")
SPARSE_TYPE = re.compile("indexed|sparse|compressed")
RECURRENT_KEY = re.compile(r"(^|_)(mamba|ssm|kda|conv_kernel|conv_l_cache|linear_attn|lru|hybrid_override)(_|$)")
SPARSE_KEY = re.compile(r"index_topk|indexer_|sparse_attention|sparse_config")
FLAG_KEYS = {"sinks": re.compile(r"(^|_)sinks?(_|$)"), "qk_norm": re.compile(r"qk_(layer_?)?norm$")}
KIMI_KEYS = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}
PREFIXES = {SLIDING: "swa_", FULL: "global_"}  # of the keys that hold for one type of layer


class _Whole(BaseModel):
    """What a config says of all layers."""

    num_hidden_layers: Whole = 0
    layer_types: list[str] = []
    layers_block_type: list[str] = []
    hidden_size: Count = Workload.hidden_size
    hidden_act: Any = None
    hidden_activation: Any = None
    dtype: str | None = None
    torch_dtype: str = "bfloat16"


class _Mlp(BaseModel):
    intermediate_size: Whole = 0
    moe_intermediate_size: Whole = 0
    shared_expert_intermediate_size: Whole = 0
    n_shared_experts: Whole = 0

    def sizes(self) -> list[int]:
        shared = self.shared_expert_intermediate_size or self.n_shared_experts * self.moe_intermediate_size
        return [size for size in (self.intermediate_size, self.moe_intermediate_size, shared) if size]


class _DeltaRule(BaseModel):
    """Qwen's keys; or Kimi's, for a gate on each channel."""

    linear_num_key_heads: Count | None = None
    linear_num_value_heads: Count | None = None
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_heads: Count | None = None
    linear_head_dim: Count = 128
    linear_conv_kernel_dim: Count = 4

    def recurrence(self) -> Recurrence | None:
        if key_heads := self.linear_num_key_heads:
            heads, sizes = (
                (key_heads, self.linear_num_value_heads or key_heads),
                (self.linear_key_head_dim, self.linear_value_head_dim),
            )
            return Recurrence(heads, sizes, self.linear_conv_kernel_dim)
        if count := self.linear_num_heads:
            size = self.linear_head_dim
            return Recurrence((count, count), (size, size), self.linear_conv_kernel_dim, gates_channels=True)
        return None


class _Attention(BaseModel):
    """What a config says of a layer's attention, beyond RoPE."""

    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Whole = 0
    v_head_dim: Count | None = None
    attn_logit_softcapping: Positive | None = None
    sliding_window: Whole = 0
    use_sliding_window: bool = True
    kv_lora_rank: Count | None = None
    q_lora_rank: Whole | None = None
    qk_nope_head_dim: Whole = 0
    qk_rope_head_dim: Whole = 0


def model_in(path: Path, head_size: int | None, rotary_dim: int | None) -> Model:
    """The sizes are the user's, and count here only where the config leaves them open."""
    with opened(path) as whole:
        keys, found = text_keys(whole), parsed_text(whole)
        skeleton = skeleton_of(found.config) if found and not keys.get("own_pairing") else None
        return _Reader(keys, skeleton, {"head_size": head_size, "rotary_dim": rotary_dim}).model()


@dataclass
class _Reader:
    keys: Keys
    skeleton: Skeleton | None
    options: Keys

    def __post_init__(self) -> None:
        self.keys = with_lists_by_layer(self.keys)
        self.whole = validated(_Whole, self.keys)
        self.types = self.whole.layer_types or self.whole.layers_block_type
        self.refusal = None if self.keys.get("own_pairing") else family_of(self.keys["model_type"]).refusal
        try:
            keys = {key: value for key, value in self.keys.items() if not key.startswith(PREFIXES[SLIDING])}
            self.rope = None if self.refusal else ModelConfig.of(keys)
        except NoRopeError:
            self.rope = None

    def model(self) -> Model:
        whole, skeleton = self.whole, self.skeleton or Skeleton()
        names = (str(name) for name in (whole.hidden_activation, whole.hidden_act))
        activation = next((ACTIVATIONS[name] for name in names if name in ACTIVATIONS), Workload.activation)
        mlps = [validated(_Mlp, self.keys | own) for own in self.keys["per_layer_config"].values() or [{}]]
        gates = skeleton.gate_sizes or [size for mlp in mlps for size in mlp.sizes()] or [Workload.intermediate_size]
        common: Keys = {"hidden_size": whole.hidden_size, "intermediate_size": gates[0], "activation": activation}

        recurrent = self._unserved(RECURRENT, skeleton.recurrent, RECURRENT_TYPE, RECURRENT_KEY)
        recurrence = self._recurrence()
        sparse = self._unserved(SPARSE, skeleton.sparse, SPARSE_TYPE, SPARSE_KEY)
        dense: dict[Workload, None] = {}
        others: dict[Workload, None] = {}
        has_attention = "num_attention_heads" in self.keys or self.keys["per_layer_config"] or not recurrent
        for index, kind, own in self._attention_layers() if has_attention else ():
            is_sparse = sparse and (not sparse.layers or index in sparse.layers)
            (others if is_sparse else dense)[Workload(**self._attention(kind, own) | common)] = None
        rope = Unserved(f"opreg lacks its RoPE, since it {self.refusal}") if self.refusal else None
        unknown = [] if self.skeleton else list(FLAG_KEYS)
        return Model(
            layers=list(dense),
            dtype=whole.dtype or whole.torch_dtype,
            sparse_layers=list(others),
            common=Workload(**common),
            gate_sizes=list(dict.fromkeys(gates)),
            norm_sizes=list(dict.fromkeys(skeleton.norm_sizes)),
            recurrence=recurrence,
            unserved=list(filter(None, (None if recurrence else recurrent, sparse, rope))),
            unknown=unknown + (["is_neox"] if self.rope and not self.rope.is_known else []),
        )

    def _recurrence(self) -> Recurrence | None:
        kimis = self.keys.get("linear_attn_config")  # as its checkpoints have it
        kimis = kimis if isinstance(kimis, dict) and "kda_layers" in kimis else {}
        renamed = {ours: kimis[theirs] for theirs, ours in KIMI_KEYS.items() if theirs in kimis}
        return validated(_DeltaRule, self.keys | renamed).recurrence()

    def _is_stated(self, flag: str) -> bool:
        return any(value is True and FLAG_KEYS[flag].search(key) for key, value in self.keys.items())

    def _unserved(self, reason: str, built: set[int], types: re.Pattern[str], keys: re.Pattern[str]) -> Unserved | None:
        if layers := built | {index for index, kind in enumerate(self.types) if types.search(kind)}:
            return Unserved(reason, sorted(layers))
        shown = () if self.skeleton else (key for key, value in self.keys.items() if value and keys.search(key))
        return next((Unserved(f"{reason}, which {key} shows") for key in shown), None)

    def _attention_layers(self) -> Iterator[tuple[int, str, Keys]]:
        """Each one's index, its type, and the keys that hold for it alone."""
        own, built = self.keys["per_layer_config"], self.skeleton.attention if self.skeleton else {}
        has_window = self.keys.get("sliding_window") or any(each.get("sliding_window") for each in own.values())
        has_two_tables = self.rope and len(self.rope.tables()) > 1
        if built and not has_two_tables:
            untyped = [SLIDING if has_window else FULL]
        else:
            untyped = [FULL, SLIDING] if has_window or has_two_tables else [FULL]
        for index in built or range(len(self.types)) or own or [0]:
            for kind in self.types[index : index + 1] or untyped:
                if built or kind not in WITHOUT_ATTENTION:
                    prefix = PREFIXES.get(kind)
                    typed = {k.removeprefix(prefix): v for k, v in self.keys.items() if prefix and k.startswith(prefix)}
                    yield index, kind, typed | own.get(index, {}) | built.get(index, {})

    def _attention(self, kind: str, own: Keys) -> Keys:
        """The fields of a layer's workload."""
        layer = validated(_Attention, self.keys | own)
        rope = self._rope(kind, own)
        is_latent = bool(layer.kv_lora_rank)
        head_size = layer.head_dim or max(self.whole.hidden_size // layer.num_attention_heads, 1)
        if rope:
            head_size = rope.head_size
        elif is_latent:
            head_size = layer.qk_rope_head_dim or layer.qk_nope_head_dim or head_size
        rotary_dim = rope.rotary_dim if rope else layer.qk_rope_head_dim if is_latent else head_size
        window = layer.sliding_window if layer.use_sliding_window and "sliding" in kind else None
        flags = {flag: own.get(flag, self._is_stated(flag)) for flag in FLAG_KEYS}
        return flags | stated(
            {
                "query_heads": layer.num_attention_heads,
                "kv_heads": layer.num_key_value_heads or layer.num_attention_heads,
                "head_size": head_size,
                "value_size": None if is_latent or layer.v_head_dim == head_size else layer.v_head_dim,
                "rotary_dim": rotary_dim,
                "is_rotated": rope is not None,
                "is_neox": rope and rope.is_neox_style,
                "sections": rope and rope.mrope_section,
                "interleaved": rope and rope.mrope_interleaved,
                "soft_cap": layer.attn_logit_softcapping,
                "window": None if self.types and kind == FULL else own.get("window", window) or None,
                "latent_size": layer.kv_lora_rank,
                "query_latent_size": layer.q_lora_rank or None,
                "expanded_sizes": (layer.qk_nope_head_dim + rotary_dim, layer.v_head_dim)
                if is_latent and layer.v_head_dim
                else None,
            }
        )

    def _rope(self, kind: str, own: Keys) -> RopeSpec | None:
        """A workload has no angles, so the config need not settle them, nor the pairing."""
        config = self.rope
        if config is None or not is_rotated(config, kind, own):
            return None
        angles: Keys = {"base": 10000} | ({} if config.family.pairing else {"rope_scaling": {}})
        arguments = config.arguments_of(kind, own, validated(Overrides, angles | {"max_position": 1}))
        for name, reason in open_questions(config, arguments).items():
            if name in self.options and not self.options[name] and not (name == "head_size" and "head_dim" in own):
                raise ConfigError(f"{reason}; pass --{name.replace('_', '-')}")
        return RopeSpec.parse(**arguments)
