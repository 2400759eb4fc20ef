"""Everything that opreg raises."""

from collections.abc import Iterable
from difflib import get_close_matches


class OpregError(Exception):
    """The base of all of opreg's errors."""


class InvalidInputError(OpregError, ValueError):
    """An argument is wrong. Nothing has been written."""


class NoBackendError(OpregError):
    """Every backend declined. The message lists their reasons."""


class UnknownOpError(OpregError):
    """No operator has that name."""


class ConfigError(OpregError):
    """A selection file, a model's config or a declaration is wrong."""


class ParityError(OpregError):
    """A backend's result differs from the reference's."""


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Say that `name` is no known `kind` of thing, and which one was probably meant."""
    names = sorted(known)
    nearest = get_close_matches(str(name).lower(), names, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"
    return f"unknown {kind} {name!r}; {hint}"
