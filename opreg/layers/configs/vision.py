"""What the config of a vision-language model says of its images."""

from dataclasses import dataclass, replace
from typing import Literal

from pydantic import AliasChoices, BaseModel, Field

from opreg.core.errors import ConfigError, quoted
from opreg.layers.configs.config_file import vision_keys
from opreg.layers.configs.model_config import ModelConfig
from opreg.layers.fields import Count, Keys, Positive, Whole, stated, validated
from opreg.layers.table import rule_name

LONGEST_SIDE = 8192  # patches. Qwen's processors allow 65,536 an image, at up to 200 to 1: a side of 3620.


@dataclass(frozen=True)
class VisionFamily:
    """How time runs in a video, and the defaults of the family's config classes."""

    # "frames": a position for each frame. "seconds": tokens_per_second positions a second.
    # "timestamps": the prompt states the time in words, and each frame counts as an image.
    time: Literal["frames", "seconds", "timestamps"]
    width: int  # of the tower
    width_key: str = "hidden_size"
    image_token_id: int = 151655
    video_token_id: int = 151656


_QWEN3 = VisionFamily("timestamps", 1152)
_QWEN3_5 = replace(_QWEN3, image_token_id=248056, video_token_id=248057)
FAMILIES = {
    "qwen2_vl": VisionFamily("frames", 1280, "embed_dim"),
    "qwen2_5_vl": VisionFamily("seconds", 3584),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), _QWEN3),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_exp", "qwen4_moe"), _QWEN3_5),
}


def vision_family(model_type: object) -> VisionFamily:
    name = str(model_type)
    if name in FAMILIES:
        return FAMILIES[name]
    if name.removesuffix("_text").removesuffix("_vision") in FAMILIES:
        raise ConfigError(f"model_type {name!r} is only a part of a model; pass the whole model's config")
    raise ConfigError(f"opreg does not know the images of model_type {quoted(model_type)}, only {', '.join(FAMILIES)}")


class Placeholders(BaseModel):
    """How images and videos stand in a prompt."""

    image_token_id: Whole
    video_token_id: Whole
    spatial_merge_size: Count = 2  # a token stands for a square of patches with this side
    tokens_per_second: Positive = 4

    @classmethod
    def of(cls, whole: Keys, family: VisionFamily) -> "Placeholders":
        ids = {key: whole.get(key) for key in ("image_token_id", "video_token_id")}
        return validated(cls, vision_keys(whole) | vars(family) | stated(ids))


class Tower(ModelConfig):
    """The keys of a vision tower that concern its RoPE."""

    def _rule(self, table: Keys, max_position: int) -> Keys:
        if rule_name(table) not in ("default", "axial"):
            raise ConfigError(f"rope_type is {quoted(rule_name(table))}, but a vision tower's must be 'axial'")
        return stated({"rope_type": "axial", "rope_theta": table.get("rope_theta")})


class _Sizes(BaseModel):
    embed_dim: Count | None = None
    hidden_size: Count | None = None
    num_heads: Count = Field(16, validation_alias=AliasChoices("num_attention_heads", "num_heads"))


def tower_of(whole: Keys, layer_type: str | None) -> Tower | None:
    """The vision tower, if `layer_type` asks for it or `whole` is the config of one."""
    model_type = str(whole.get("model_type"))
    name = model_type.removesuffix("_vision")
    # In released files, a tower has the whole model's model_type. Only its depth tells it apart.
    is_tower = name in FAMILIES and (name != model_type or ("depth" in whole and "vision_config" not in whole))
    if not is_tower and layer_type != "vision":
        return None
    family, keys = vision_family(name), whole if is_tower else vision_keys(whole)
    sizes = validated(_Sizes, keys)
    settled = {
        "hidden_size": getattr(sizes, family.width_key) or family.width,
        "num_attention_heads": sizes.num_heads,
        "max_position_embeddings": LONGEST_SIDE,
        "own_pairing": "neox",
        "layer_types": ["vision"],
    }
    return validated(Tower, settled | {key: keys.get(key) for key in ("rope_theta", "rope_parameters", "rope_scaling")})
