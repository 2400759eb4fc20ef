"""What a `model_type` implies, from families.toml."""

import json
import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

from opreg.core.errors import LONGEST_NAME
from opreg.layers.configs.transformers_config import is_older_than

FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Family:
    name: str
    pairing: str | None  # None if the family is unknown
    refusal: str | None
    traits: frozenset[str]
    ignored_keys: frozenset[str]  # which other families read
    scaled_layer_types: list[str]  # if an older config describes two kinds of layer with one set of keys
    defaults: dict[str, Any]


def model_type_of(architecture: str, more: Collection[str]) -> str | None:
    """The family, or the one of `more` model types, after which a class such as Qwen2VLForCausalLM is named."""
    stem = re.sub(r"(Text)?(For[A-Z].*|LMHeadModel|Model)?$", "", architecture[:LONGEST_NAME], count=1)
    tables = _tables()
    if stem in tables["classes"]:
        return str(tables["classes"][stem])
    listed = (name for table in ("pairing", "refused") for names in tables[table].values() for name in names.split())
    names = (name.removesuffix("_text") for name in (*listed, *more))
    return next((name for name in names if _letters(name) == _letters(stem)), None)


def _letters(name: str) -> str:
    return re.sub("[-_]", "", name).lower()


def family_of(model_type: str) -> Family:
    def listing(table: dict[str, str]) -> list[str]:
        return [key for key, names in table.items() if {model_type, f"{model_type}_text"} & {*names.split()}]

    tables = _tables()
    model_type = tables["same_as"].get(model_type, model_type)
    pairings = listing(tables["pairing"])
    for version, earlier in tables["before"].items():
        if (pairing := listing(earlier["pairing"])) and is_older_than(version):
            pairings = pairing
    unread = tables["read_only_by"].keys() - listing(tables["read_only_by"]) | {*listing(tables["ignored_by"])}
    return Family(
        model_type,
        next(iter(pairings), None),
        next(iter(listing(tables["refused"])), None),
        frozenset(listing(tables["traits"])),
        frozenset(unread if pairings else ()),
        listing(tables["scaled_layer_types"]),
        {key: json.loads(value) for key, table in tables["defaults"].items() for value in listing(table)},
    )


@cache
def _tables() -> dict[str, Any]:
    return tomllib.loads(resources.files("opreg.layers.configs").joinpath("families.toml").read_text())
