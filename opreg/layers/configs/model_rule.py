"""The scaling rule in a config, as the model's code reads it."""

import logging
from difflib import get_close_matches

from pydantic import BaseModel

from opreg.core.errors import ConfigError, quoted
from opreg.layers.configs.config_file import BESIDE_THE_RULE
from opreg.layers.configs.families import Family
from opreg.layers.fields import Count, Keys, Positive, validated
from opreg.layers.scaling import RULES
from opreg.layers.table import BYSTANDERS, rule_name

log = logging.getLogger("opreg")

ANY_RULES = {key for rule in RULES.values() for key in rule.model_fields}
VLLM_ONLY = {"attn_factor", "extrapolation_factor"}
# Qwen3-Omni repeats mrope_interleaved as interleaved. A table's own copy of the model's length is never read.
UNUSED = {"type", "interleaved", "max_position_embeddings", *BYSTANDERS}


class _Multipliers(BaseModel):
    """The LongRoPE of PhiMoE and Phi-3-small states a multiplier for each list of factors."""

    short_mscale: Positive
    long_mscale: Positive
    original_max_position_embeddings: Count


def rule_of(table: Keys, family: Family, original_length: int | None, max_position: int) -> Keys:
    """`table` as `get_rope` takes it: with `rope_type`, and without the keys that the family's code ignores."""
    try:
        name = rule_name(table)
    except ConfigError as error:
        raise ConfigError(f"{error}. Or pass rope_scaling to from_config") from None
    if name == "axial":
        raise ConfigError(f"the vision tower {family.name!r} is not supported: towers lay out their axes in many ways")
    if name == "yarn" and "calls_longrope_yarn" in family.traits:
        name = "longrope"
    keys = {key: value for key, value in table.items() if key not in UNUSED} | {"rope_type": name}
    if original_length and name in ("llama3", "yarn", "longrope"):
        keys["original_max_position_embeddings"] = original_length
    if name == "longrope" and "long_mscale" in keys and "long_mscale" not in family.ignored_keys:
        keys = _with_stated_multiplier(keys, family, max_position)

    read = {"rope_type", *BESIDE_THE_RULE, *RULES[name].model_fields} - family.ignored_keys
    if family.pairing:
        read -= VLLM_ONLY | ({"factor"} if name == "default" else set())
        _check_none_is_misspelt(keys, name)
        by_attention = {"mscale_all_dim"} if "scales_softmax" in family.traits and name != "default" else set()
        if ignored := [key for key in keys if key not in read | by_attention]:
            log.warning("model_type %r ignores %s in its RoPE parameters", family.name, quoted(ignored))
    else:
        _check_all_is_understood(keys, read)
    return {key: value for key, value in keys.items() if key in read}


def _with_stated_multiplier(keys: Keys, family: Family, max_position: int) -> Keys:
    given = validated(_Multipliers, keys)
    keys = {key: value for key, value in keys.items() if key not in ("short_mscale", "long_mscale")}
    if max_position <= given.original_max_position_embeddings:
        return keys | {"attention_factor": given.short_mscale}
    if "keeps_short_factors" in family.traits:
        log.warning("like transformers, model_type %r takes short_factor at every length", family.name)
        keys["long_factor"] = keys.get("short_factor")
    return keys | {"attention_factor": given.long_mscale}


def _check_none_is_misspelt(keys: Keys, name: str) -> None:
    """transformers would ignore a slip such as `beta_fats`, and take the default of the key that was meant."""
    unstated = sorted(RULES[name].model_fields.keys() - keys.keys() - VLLM_ONLY - UNUSED)
    for key in keys.keys() - ANY_RULES - _Multipliers.model_fields.keys():
        alike = [each for each in unstated if each.split("_")[0] == key.split("_")[0]]
        if meant := get_close_matches(key[:100], unstated, n=1, cutoff=0.85) or alike:
            raise ConfigError(f"{key} is not supported with rope_type {name!r}; did you mean {' or '.join(meant)}?")


def _check_all_is_understood(keys: Keys, read: set[str]) -> None:
    """An unknown family's code may read any key. Only those of another rule than the named one are surely idle."""
    idle = set() if keys["rope_type"] == "default" else ANY_RULES - {"alpha"}
    for key, value in keys.items():
        if key not in read | idle or (key in VLLM_ONLY and value != 1):
            raise ConfigError(
                f"{quoted(key)} is not supported with rope_type {keys['rope_type']!r}; pass rope_scaling to from_config"
            )
