"""From a config as a user has it to the keys of its text model, under today's names."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opreg.core.errors import ConfigError, quoted
from opreg.layers.configs.dialects import DIALECTS, translated, with_current_names
from opreg.layers.configs.families import family_of, model_type_of
from opreg.layers.configs.stated_values import restored, unnamed_rule, without_outranked_length
from opreg.layers.configs.transformers_config import Parsed, parsed
from opreg.layers.fields import ABOUT_ROPE, OTHER_PARTS, SIZES, TEXT_PARTS, Keys, is_nested, stated

LARGEST_FILE = 2**24  # bytes
FILE_NAMES = ("config.json", "params.json")
DEEPEST_PART = 8
INHERITED = ("model_type", "dtype", "torch_dtype")  # by a text part from the whole
NAMED_LIKE_TEXT = re.compile(r"(^|_)(text|llm|lm|language)(_|$)")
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
        yield _tidied(keys, DEEPEST_PART)
    except ConfigError as error:
        raise ConfigError(f"{config if is_path else 'model config'}: {error}") from None


def vision_keys(whole: Keys) -> Keys:
    """Those of the vision tower within a whole model's."""
    part = whole.get("vision_config") or {}
    if not isinstance(part, Mapping):
        raise ConfigError(f"vision_config is {quoted(part)}, but a table of keys is needed")
    return _tidied(part, 0)


def text_keys(whole: Keys) -> Keys:
    """Those of the text model. What the file omits is as transformers fills it in."""
    text = _text_part(whole)[0]
    if (keys := translated(stated(text))) is not None:
        return keys
    if (found := parsed_text(whole)) is None:
        return _completed(stated(text))
    if not found.has_rope:
        if any(ABOUT_ROPE.search(key) or "rotary" in str(value) for key, value in found.keys.items()):
            return _completed(stated(text))  # a model with code of its own, under the name of a family without RoPE
        return found.keys | {"has_rope": False}
    family = family_of(found.keys["model_type"])
    kept = {key: text[key] for key in ("dtype", "torch_dtype") if text.get(key) is not None}
    keys = {key: family.defaults[key] for key in CODE_DEFAULTS if key in family.defaults} | kept
    keys |= restored(found.keys, text, family)
    if "num_key_value_heads" not in text and keys.get("num_attention_heads", 0) % (
        keys.get("num_key_value_heads") or 1
    ):
        del keys["num_key_value_heads"]  # the class's default is for a model with more heads
    return keys | {"stated_layer_types": text.get("layer_types")}


def parsed_text(whole: Keys) -> Parsed | None:
    """transformers' reading of the text model. Where its class builds a default one instead, of the file's alone."""
    text, path = _text_part(whole)
    found = parsed(whole)
    if found and (found.path == path or not any(key in SIZES or ABOUT_ROPE.search(key) for key in stated(text))):
        return found
    name = str(text.get("model_type"))
    if found and name.removesuffix("_text") == whole["model_type"]:
        name = found.config.model_type
    return parsed(text | {"model_type": family_of(name).name})


def _read(path: Path) -> object:
    try:
        path = path.expanduser()
        if path.is_dir():
            path = next((path / name for name in FILE_NAMES if (path / name).exists()), path)
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
        if len(content) > LARGEST_FILE:
            raise ConfigError(f"a config may have at most {LARGEST_FILE} bytes")
        return json.loads(content, object_hook=_untagged)
    except IsADirectoryError:
        raise ConfigError(f"the folder has no {' or '.join(FILE_NAMES)}") from None
    except OSError as error:
        raise ConfigError(error.strerror) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"not valid JSON: {error}") from None


def _untagged(table: Keys) -> object:
    """transformers saves an infinity as {"__float__": "Infinity"}."""
    return float(str(table["__float__"])) if table.keys() == {"__float__"} else table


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


def _tidied(config: Mapping[Any, Any], depth: int) -> Keys:
    """A copy in lower case, down to the text part, with a model_type and one table of RoPE parameters. Nulls stay."""
    keys = _lowered(config)
    if model_type := _named_by_architectures(keys):
        keys |= {} if model_type in DIALECTS else with_current_names(stated(keys))
        keys |= {"model_type": model_type, "may_have_own_code": True}
    elif _brings_own_class(keys):
        keys["may_have_own_code"] = True
    if depth and (part := _part_of(keys)):
        inner = _lowered(keys[part])
        keys[part] = _tidied(inner | _stated_above(keys, inner), depth - 1)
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


def _named_by_architectures(keys: Keys) -> str | None:
    """The family of a model whose model_type is missing or unknown."""
    family, names = family_of(str(keys.get("model_type"))), keys.get("architectures")
    if family.pairing or family.refusal or family.name in DIALECTS:
        return None
    found = {model_type_of(str(name), DIALECTS) for name in (names if isinstance(names, list) else [names])} - {None}
    return found.pop() if len(found) == 1 else None


def _brings_own_class(keys: Keys) -> bool:
    """Whether `auto_map` names a model of no known family. Such files often keep the model_type of their origin."""
    classes = keys.get("auto_map")
    if not isinstance(classes, Mapping):
        return False
    names = [str(path).rpartition(".")[2] for auto, path in classes.items() if str(auto).startswith("AutoModel")]
    return bool(names) and not any(model_type_of(name, DIALECTS) for name in names)


def _part_of(keys: Keys) -> str | None:
    """The key of the table that holds the text model, if these are not its own keys."""
    tables = {key: value for key, value in keys.items() if isinstance(value, Mapping)}
    alike = (key for key, table in tables.items() if NAMED_LIKE_TEXT.search(key) and table.keys() & SIZES)
    parts = TEXT_PARTS if "num_attention_heads" in keys else (*TEXT_PARTS, *OTHER_PARTS, *alike)
    return next((part for part in parts if part in tables), None)


def _stated_above(keys: Keys, part: Keys) -> Keys:
    """What a composite states at its top and not in its text part, as Fuyu does. It outranks a default."""
    own = stated(part)
    names = [*SIZES] if "num_attention_heads" in keys and "num_attention_heads" not in own else []
    table = own.get("rope_parameters")
    if table is None:
        names += ["rope_theta", "partial_rotary_factor", "rope_scaling"]
        names += [] if own.keys() & {"rope_theta", "rope_scaling"} else ["rope_parameters"]
    elif isinstance(table, Mapping) and table.get("rope_type") == "default":
        names += ["rope_scaling"]
    return stated({name: keys.get(name) for name in names if name not in own})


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


def _text_part(keys: Keys) -> tuple[Keys, tuple[str, ...]]:
    """Its keys, and the tables that lead to them."""
    path: tuple[str, ...] = ()
    while len(path) < DEEPEST_PART and (part := _part_of(keys)):
        text = keys[part]
        keys, path = (
            text | {key: keys[key] for key in INHERITED if key in keys and text.get(key) is None},
            (*path, part),
        )
    return keys, path


def _completed(keys: Keys) -> Keys:
    """What stands in for transformers' config class where that is absent or rejects the file."""
    family = family_of(str(keys.get("model_type", "")))
    if "needs_transformers" in family.traits:
        raise ConfigError(f"model_type {family.name!r} is read only where transformers is installed and accepts it")
    keys = without_outranked_length(family.defaults, keys) | with_current_names(keys)
    if family.name == "minimax_m2" and all(type(keys.get(key)) is int for key in ("rotary_dim", "head_dim")):
        keys.setdefault("partial_rotary_factor", keys["rotary_dim"] / max(keys["head_dim"], 1))
    if "per_layer_config" in keys:
        keys.pop("global_head_dim", None)
    return keys | {
        "unsettled": unnamed_rule(keys),
        "model_type": family.name,
        "stated_layer_types": keys.get("layer_types"),
    }
