"""From a config as a user has it to the keys of its text model, under today's names."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opreg.core.errors import ConfigError, quoted
from opreg.layers.dialects import translated, with_current_names
from opreg.layers.families import family_of
from opreg.layers.fields import TEXT_PARTS, Keys, is_nested, stated
from opreg.layers.transformers_config import normalised

LARGEST_FILE = 2**24  # bytes
FILE_NAMES = ("config.json", "params.json")
INHERITED = ("model_type", "dtype", "torch_dtype")  # by a text part from the whole
# Defaults that lie in a model's code, so that its config class does not fill them in.
CODE_DEFAULTS = ("rope_theta", "mrope_section", "position_embedding_type")
# What a table of RoPE parameters holds besides its scaling rule.
BESIDE_THE_RULE = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


@contextmanager
def opened(config: Any) -> Iterator[Keys]:
    """The whole model's keys, from a transformers config, a dict, or the path of a config.json or its folder.

    A ConfigError raised meanwhile is given the file's name.
    """
    is_path = isinstance(config, (str, os.PathLike))
    try:
        keys = _read(Path(config)) if is_path else config.to_dict() if hasattr(config, "to_dict") else config
        if not isinstance(keys, Mapping):
            raise ConfigError(f"a model's config must be a table of keys, not of type {type(keys).__name__}")
        yield _tidied(keys, TEXT_PARTS)
    except ConfigError as error:
        raise ConfigError(f"{config if is_path else 'model config'}: {error}") from None


def vision_keys(whole: Keys) -> Keys:
    """Those of the vision tower within a whole model's."""
    part = whole.get("vision_config") or {}
    if not isinstance(part, Mapping):
        raise ConfigError(f"vision_config is {quoted(part)}, but a table of keys is needed")
    return _tidied(part, ())


def text_keys(whole: Keys) -> Keys:
    """Those of the text model, as transformers reads them."""
    text = _text_part(whole)
    if (keys := translated(stated(text))) is not None:
        return keys
    keys = normalised(whole) or (None if text is whole else normalised(text))
    if keys is None:
        return _completed(stated(text))
    defaults = family_of(keys["model_type"]).defaults
    kept = {key: text[key] for key in ("dtype", "torch_dtype") if text.get(key) is not None}
    keys = {key: defaults[key] for key in CODE_DEFAULTS if key in defaults} | kept | keys
    if "num_key_value_heads" not in text and keys.get("num_attention_heads", 0) % (
        keys.get("num_key_value_heads") or 1
    ):
        del keys["num_key_value_heads"]  # the class's default is for a model with more heads
    return keys | {"stated_layer_types": text.get("layer_types")}


def _read(path: Path) -> object:
    try:
        path = path.expanduser()
        if path.is_dir():
            path = next((path / name for name in FILE_NAMES if (path / name).exists()), path)
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
        if len(content) > LARGEST_FILE:
            raise ConfigError(f"a config may have at most {LARGEST_FILE} bytes")
        return json.loads(content)
    except IsADirectoryError:
        raise ConfigError(f"the folder has no {' or '.join(FILE_NAMES)}") from None
    except OSError as error:
        raise ConfigError(error.strerror) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"not valid JSON: {error}") from None


def _lowered(table: Mapping[Any, Any]) -> Keys:
    """A copy with its keys, and the names of its model and rule, in lower case."""
    keys: Keys = {}
    for key, value in table.items():
        name = str(key).lower()
        if keys.get(name) is None:
            keys[name] = value
        elif value is not None and value is not keys[name]:
            raise ConfigError(f"the key {quoted(name)} is given twice, in different letter case")
    for key in ("model_type", "rope_type", "type"):
        if isinstance(keys.get(key), str):
            keys[key] = keys[key].strip().lower()
    if isinstance(keys.get("layer_types"), list):
        keys["layer_types"] = [name.lower() if isinstance(name, str) else name for name in keys["layer_types"]]
    return keys


def _tidied(config: Mapping[Any, Any], parts: tuple[str, ...]) -> Keys:
    """A copy in lower case, down to the text part, with one table of RoPE parameters. Nulls stay."""
    keys = _lowered(config)
    for index, part in enumerate(parts):
        if isinstance(keys.get(part), Mapping):
            keys[part] = _tidied(keys[part], parts[index + 1 :])
    for key in ("rope_parameters", "rope_scaling"):
        if isinstance(keys.get(key), Mapping):
            table = _lowered(keys[key])
            keys[key] = {name: _lowered(each) if isinstance(each, Mapping) else each for name, each in table.items()}
    if family_of(str(keys.get("model_type"))).scaled_layer_types and isinstance(keys.get("rope_scaling"), dict):
        _name_the_rule(keys["rope_scaling"])
    if all(keys.get(key) and isinstance(keys[key], dict) for key in ("rope_parameters", "rope_scaling")):
        keys["rope_parameters"] = _with_added_scaling(keys)
        del keys["rope_scaling"]
    return keys


def _name_the_rule(scaling: Keys) -> None:
    """`rope_scaling` is merged into tables that say "default" under `rope_type`, which would outrank `type`."""
    if "type" in scaling:
        scaling.setdefault("rope_type", scaling["type"])


def _with_added_scaling(keys: Keys) -> Keys:
    """Model cards tell users to add `rope_scaling` to a file. It changes the rule; the base stays."""
    table, scaling = keys["rope_parameters"], dict(keys["rope_scaling"])
    if is_nested(scaling):
        return scaling
    if not is_nested(table):
        return {key: table[key] for key in BESIDE_THE_RULE if key in table and keys.get(key) is None} | scaling
    scaled = family_of(str(keys.get("model_type"))).scaled_layer_types
    if not scaled:
        raise ConfigError("rope_scaling does not say which layer type it is for; put its keys into rope_parameters")
    return {name: each | scaling if name in scaled and isinstance(each, dict) else each for name, each in table.items()}


def _text_part(keys: Keys) -> Keys:
    for part in TEXT_PARTS:
        if isinstance(text := keys.get(part), dict):
            keys = text | {key: keys[key] for key in INHERITED if key in keys and text.get(key) is None}
    return keys


def _completed(keys: Keys) -> Keys:
    """What stands in for transformers' config class where that is absent or rejects the file."""
    family = family_of(str(keys.get("model_type", "")))
    if "needs_transformers" in family.traits:
        raise ConfigError(f"model_type {family.name!r} is read only where transformers is installed and accepts it")
    keys = family.defaults | with_current_names(keys)
    if family.name == "minimax_m2" and all(type(keys.get(key)) is int for key in ("rotary_dim", "head_dim")):
        keys.setdefault("partial_rotary_factor", keys["rotary_dim"] / max(keys["head_dim"], 1))
    if "per_layer_config" in keys:
        keys.pop("global_head_dim", None)
    return keys | {"model_type": family.name, "stated_layer_types": keys.get("layer_types")}
