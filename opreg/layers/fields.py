"""The kinds of key and number in a model's config, and the error for a wrong one."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError
from pydantic_core import ErrorDetails

from opreg.core.errors import ConfigError, quoted

Model = TypeVar("Model", bound=BaseModel)
Keys = dict[str, Any]

# The tables in which a composite's text model may lie. The first that is there counts.
TEXT_PARTS = ("vlm_config", "thinker_config", "text_config", "llm_config", "language_config")
OTHER_PARTS = ("decoder_config", "decoder", "encoder")
SIZES = ("hidden_size", "num_attention_heads", "head_dim", "max_position_embeddings")
ABOUT_ROPE = re.compile(r"(^|_)(rope|rotary)")


class NoRopeError(ConfigError):
    """The model, or the layers that were asked for, rotate nothing."""


def stated(keys: Mapping[str, Any]) -> Keys:
    """Those that are not null."""
    return {key: value for key, value in keys.items() if value is not None}


def is_nested(parameters: Keys) -> bool:
    """Whether RoPE parameters hold a table for each layer type."""
    return any(isinstance(value, Mapping) for value in parameters.values())


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"is {value}, but a number is needed")
    return value


Whole = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_a_flag)]
Count = Annotated[Whole, Field(gt=0)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Positive = Annotated[Real, Field(gt=0)]


def validated(model: type[Model], values: Keys) -> Model:
    """Build `model` from the values that are not None, or raise a ConfigError that names the keys."""
    try:
        return model.model_validate(stated(values))
    except ValidationError as error:
        raise ConfigError("; ".join(_describe(fault) for fault in error.errors()[:3])) from None


def _describe(fault: ErrorDetails) -> str:
    key = "".join(f"[{part}]" if isinstance(part, int) else part for part in fault["loc"])
    match fault["type"]:
        case "missing":
            return f"{key} is missing"
        case "extra_forbidden":
            return f"{key} is not supported with this rope_type"
        case "value_error":
            return f"{key} {fault['ctx']['error']}".strip()
    return f"{key} is {quoted(fault['input'])}, but {fault['msg'].replace('Input', 'it', 1)}"
