"""Puts back the values of a file that transformers' config class has replaced with those of a default model."""

from collections.abc import Mapping

from opreg.core.errors import quoted
from opreg.layers.configs.dialects import with_current_names
from opreg.layers.configs.families import SLIDING, Family
from opreg.layers.fields import ABOUT_ROPE, SIZES, Keys, is_nested, stated

ORIGINAL_LENGTH = "original_max_position_embeddings"
# Keys at the top of a file that belong in its tables, and the argument of `from_config` that stands for each.
AT_THE_TOP = {"rope_theta": "base", "partial_rotary_factor": "rotary_dim"}

Tables = dict[str | None, Keys]  # RoPE parameters by layer type or, if all layers share them, under None


def restored(taken: Keys, file: Keys, family: Family) -> Keys:
    """`taken`, the class's keys, with what `file` states.

    A value that could be meant for several layer types goes under "unsettled", by the argument that settles it.
    """
    own = stated(file)
    top = with_current_names({key: value for key, value in own.items() if ABOUT_ROPE.search(key)})
    keys = without_outranked_length(taken, own) | {key: own[key] for key in SIZES if type(own.get(key)) is int}
    if "null_base_is_no_rope" in family.traits and taken.get("rope_parameters", {}).get("rope_theta") is None:
        return keys
    keys |= {key: value for key, value in top.items() if isinstance(value, list)}  # one for each layer
    if not isinstance(taken.get("rope_parameters"), Mapping):
        return keys
    tables, given = _tables(taken["rope_parameters"]), _tables(_stated_table(own))
    if not given and "rope_scaling" in file:  # null means no scaling, whatever the default model has
        tables = {name: _unscaled(table) for name, table in tables.items()}

    unsettled = unnamed_rule(own)
    if None in given and None not in tables:
        scaling = given.pop(None)
        given = dict.fromkeys(
            family.scaled_layer_types or (name for name in tables if _holds(tables[name], scaling)), scaling
        )
        if not given:
            unsettled["rope_scaling"] = f"the RoPE parameters are {quoted(scaling)}, for an unstated type of layer"
    if "rope_local_base_freq" in top and SLIDING in tables:
        given[SLIDING] = {"rope_theta": top["rope_local_base_freq"]} | given.get(SLIDING, {})
    for name in tables.keys() & given.keys():
        tables[name] |= {key: value for key, value in given[name].items() if value != "default"}

    for key, argument in AT_THE_TOP.items():
        unstated = {name: table for name, table in tables.items() if key not in given.get(name, {})}
        if key == "rope_theta" and "rope_local_base_freq" in family.defaults:
            unstated.pop(SLIDING, None)
        if type(value := top.get(key)) not in (int, float):
            continue
        if key == "partial_rotary_factor" and any(table.get(key) == value for table in given.values()):
            continue  # the file shows which layers it is for
        found = [table.get(key) for table in unstated.values()]
        if family.scaled_layer_types or all(each == found[0] for each in found):
            for table in unstated.values():
                table[key] = value
        elif any(table.get(key) != value for name, table in unstated.items() if name != SLIDING):
            unsettled[argument] = f"{key} is {quoted(value)}, for an unstated type of layer"
    parameters = tables[None] if None in tables else taken["rope_parameters"] | tables
    return keys | {"rope_parameters": parameters, "unsettled": unsettled}


def unnamed_rule(file: Keys) -> dict[str, str]:
    """transformers takes a table that names no rule for the default one, and drops its factor."""
    for table in _tables(_stated_table(file)).values():
        if table.get("factor") not in (None, 1) and not (table.get("rope_type") or table.get("type")):
            return {"rope_scaling": f"factor is {quoted(table['factor'])}, but rope_type is missing"}
    return {}


def without_outranked_length(defaults: Keys, file: Keys) -> Keys:
    """Phi-3's default original length lies at the top, where it would outrank the one in a file's table."""
    is_outranked = ORIGINAL_LENGTH in _stated_table(file) and ORIGINAL_LENGTH not in file
    return {key: value for key, value in defaults.items() if not (is_outranked and key == ORIGINAL_LENGTH)}


def _stated_table(file: Keys) -> Keys:
    table = file.get("rope_scaling") or file.get("rope_parameters")
    return stated(table) if isinstance(table, Mapping) else {}


def _tables(parameters: Keys) -> Tables:
    if not is_nested(parameters):
        return {None: dict(parameters)} if parameters else {}
    return {name: dict(table) for name, table in parameters.items() if isinstance(table, Mapping)}


def _unscaled(table: Keys) -> Keys:
    if "factor" not in table:
        return table
    return {key: table[key] for key in (*AT_THE_TOP, "mrope_section") if key in table} | {"rope_type": "default"}


def _holds(table: Keys, values: Keys) -> bool:
    return all(table.get(key) == value for key, value in values.items() if key != "type")
