"""What the installed transformers makes of a config: its defaults, its renamed keys and its text part.

Only transformers' own config classes run, on a copy. They get nothing that could make them use the network.
"""

import copy
import dataclasses
import logging
import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.torch_version import TorchVersion

from opreg.core.errors import quoted
from opreg.layers.fields import ABOUT_ROPE, OTHER_PARTS, TEXT_PARTS, Keys, stated

log = logging.getLogger("opreg")

MOST_LAYERS = 2**16  # config classes build lists with an entry for each layer
PARTS = (*TEXT_PARTS, *OTHER_PARTS)
# Other tables describe image and audio towers, whose classes may look a backbone up on the Hub.
TEXT_TABLES = re.compile("rope|attn|attention|ffn|per_layer")


class Parsed(NamedTuple):
    config: Any  # transformers' own, of the text model
    path: tuple[str, ...]  # the tables in which its classes looked for that
    keys: Keys  # without nulls

    @property
    def has_rope(self) -> bool:
        return any(ABOUT_ROPE.search(field.name) for field in dataclasses.fields(self.config))


def is_older_than(version: str) -> bool:
    """False if transformers is not installed."""
    try:
        import transformers
    except ImportError:
        return False
    return bool(TorchVersion(transformers.__version__) < version)


def parsed(keys: Keys) -> Parsed | None:
    """None if transformers is absent, or cannot speak for this config."""
    try:
        with warnings.catch_warnings(action="ignore"):
            config, path = _text_config(_config_class(keys["model_type"]).from_dict(_for_text(keys)))
            text = stated(config.to_dict() | {"layer_types": getattr(config, "layer_types", None)})  # may be a property
    except Exception as error:  # config classes raise all kinds, also over keys that play no part in RoPE
        log.debug("the model's config is read without transformers: %s", quoted(error))
        return None
    # A class may keep a size under another name, such as n_embd.
    text |= stated({key: text.get(name) for key, name in config.attribute_map.items()})
    for table in text.get("rope_parameters", {}).values():
        if isinstance(table, dict) and table.get("rope_type") == "default":
            table.setdefault("partial_rotary_factor", 1.0)  # only the scaling rules also look for it at the top
    return Parsed(config, path, text)


def _config_class(model_type: str) -> Any:
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING

    if is_older_than("5"):
        raise LookupError("transformers has rope_parameters since version 5")
    kind = CONFIG_MAPPING[model_type]
    if not kind.__module__.startswith("transformers."):
        raise LookupError(f"{kind.__name__} is not transformers' own")
    has_text = hasattr(kind, "rope_parameters") or kind.sub_configs.keys() & PARTS
    if kind.sub_configs and not has_text:
        raise LookupError(f"{kind.__name__} has no text model")
    return kind


def _for_text(keys: Mapping[str, Any]) -> Keys:
    """A deep copy without the other towers."""
    kept: Keys = {}
    for key, value in keys.items():
        if "layer" in key and "vocab" not in key and type(value) is int and value > MOST_LAYERS:
            raise ValueError(f"{key} is more than {MOST_LAYERS}")
        if not isinstance(value, Mapping):
            if "backbone" not in key and key != "num_labels":
                kept[key] = copy.deepcopy(value)
        elif key in PARTS:
            _check_part(value)
            kept[key] = _for_text(value)
        elif TEXT_TABLES.search(key):
            kept[key] = copy.deepcopy(dict(value))
    return kept


def _check_part(keys: Mapping[str, Any]) -> None:
    """A part's model_type chooses a class too."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING

    if keys.get("model_type") in CONFIG_MAPPING:
        _config_class(keys["model_type"])


def _text_config(config: Any, path: tuple[str, ...] = ()) -> tuple[Any, tuple[str, ...]]:
    for part in PARTS:
        if hasattr(inner := getattr(config, part, None), "to_dict"):
            return _text_config(inner, (*path, part))
    return config, path
