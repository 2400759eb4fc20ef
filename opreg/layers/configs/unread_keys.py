"""Keys in the config of an unknown family which show that the guess at its RoPE may be wrong."""

import re
from collections.abc import Iterator, Mapping

from opreg.core.errors import quoted
from opreg.layers.fields import ABOUT_ROPE, Keys, NoRopeError

ELSEWHERE = re.compile(r"vision|visual|image|video|audio|speech|index|(^|_)(vit|mm|no_rope)(_|$)")
ATTENTION_TABLES = re.compile(r"(attn|attention)_config")
SWITCHES = re.compile(r"(use_|apply_)?(rope|rotary)(_pos|_position)?(_emb|_embeddings?)?")
POSITION_KINDS = re.compile(r"pos(ition|itional)?_(emb|embed|embeddings?|encoding)(_type)?")
HEAD_SIZES = re.compile(r"(^|_)(kv_channels|head_(dim|size)s?|d_head|d_kv|dim_head|size_per_head)(_|$)")
OTHER_HEADS = re.compile(r"(^|_)(v|value|nope|linear|mamba|ssm|kda|gdn|lightning|lm|mtp)(_|$)")
HEAD_COUNTS = re.compile(r"(^|_)(attention|query|q|n|num)_heads(_|$)")
NO_SCALING: tuple[object, ...] = (0, 1, "", "default", "none", "no_scaling", "origin", "original", "rope", {}, [])


def check_it_has_rope(unread: Keys) -> None:
    for path, key, value in _entries(unread):
        is_alibi_or_nope = value is True and re.search("alibi|use_nope", key)
        is_switched_off = value is False and SWITCHES.fullmatch(key)
        is_other_kind = isinstance(value, str) and POSITION_KINDS.fullmatch(key) and not _names_rope(value)
        if is_alibi_or_nope or is_switched_off or is_other_kind:
            raise NoRopeError(f"{path} is {quoted(value)}, so the model has no RoPE")


def contradictions(unread: Keys, guess: Keys, heads: int | None) -> dict[str, str]:
    """For each argument of `get_rope` on which a key disagrees with `guess`, what that key says.

    `heads` is the count by which the hidden size was divided, if the head size is not stated.
    """
    found: dict[str, str] = {}
    for path, key, value in _entries(unread):
        if argument := _contradicted(key, value, guess, heads):
            found.setdefault(argument, f"{path} is {quoted(value)}")
    return found


def _names_rope(value: str) -> bool:
    return "rope" in value.lower() or "rotary" in value.lower()


def _entries(unread: Keys) -> Iterator[tuple[str, str, object]]:
    """Each key's path, the name to judge it by, and its value. Tables about attention or RoPE are opened."""
    for key, value in unread.items():
        if ELSEWHERE.search(key) or value is None:
            continue
        if isinstance(value, Mapping) and (ATTENTION_TABLES.fullmatch(key) or ABOUT_ROPE.search(key)):
            prefix = "rope_" if ABOUT_ROPE.search(key) else ""
            inner = ((str(name), each) for name, each in value.items() if each is not None)
            yield from ((f"{key}.{name}", prefix + name.lower(), each) for name, each in inner)
        else:
            yield key, key, value


def _contradicted(key: str, value: object, guess: Keys, heads: int | None) -> str | None:
    """The argument that `key` seems to be about, unless its value is the one that was guessed."""

    def unless(*agreeing: object, argument: str) -> str | None:
        if value is True:  # which Python takes for a factor of 1
            return None if any(each is True for each in agreeing) else argument
        values = value if isinstance(value, list) else [value]
        return None if all(each in agreeing for each in values) else argument

    is_neox = guess["is_neox_style"]
    if HEAD_SIZES.search(key) and not OTHER_HEADS.search(key) and not ABOUT_ROPE.search(key):
        is_beside_a_rotated_part = "qk_head_dim" in key and not heads  # as in latent attention
        return None if is_beside_a_rotated_part else unless(guess["head_size"], argument="head_size")
    if heads and HEAD_COUNTS.search(key) and not OTHER_HEADS.search(key) and "kv" not in key:
        return unless(heads, argument="head_size")
    if re.search("yarn|ntk|mrope", key):
        return unless(*NO_SCALING, argument="rope_scaling")
    if not ABOUT_ROPE.search(key):
        return None
    if re.search("scal|ratio|compress|alpha|[23]d|section", key):
        return unless(*NO_SCALING, argument="rope_scaling")
    if re.search("theta|base|freq", key):
        return unless(guess["base"], argument="base")
    if re.search("pct|percent|fraction|partial|dim", key):
        return unless(guess["rotary_dim"], guess["rotary_dim"] / guess["head_size"], argument="rotary_dim")
    if re.search("interleav|traditional|gptj", key):
        return unless(not is_neox, argument="is_neox_style")
    if "neox" in key:
        return unless(is_neox, argument="is_neox_style")
    if re.search("type|factor", key):
        return unless(*NO_SCALING, argument="rope_scaling")
    return None
