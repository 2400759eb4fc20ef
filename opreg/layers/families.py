"""What a `model_type` implies, from families.toml."""

import json
import tomllib
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

from opreg.layers.transformers_config import is_older_than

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


def family_of(model_type: str) -> Family:
    def listing(table: dict[str, str]) -> list[str]:
        return [key for key, names in table.items() if {model_type, f"{model_type}_text"} & {*names.split()}]

    tables = _tables()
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
    return tomllib.loads(resources.files("opreg.layers").joinpath("families.toml").read_text())
