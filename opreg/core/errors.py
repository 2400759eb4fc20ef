"""Everything that opreg raises, and how a message quotes what the user gave."""

import reprlib
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Self

LONGEST_NAME = 100  # characters, as are the next two
LONGEST_LINE = 1000
LONGEST_MESSAGE = 20_000

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = LONGEST_NAME
_brief.maxlevel = 2


class OpregError(Exception):
    """The base of all of opreg's errors. A message stays readable, however long the input that it echoes."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(shortened(each) if isinstance(each, str) else each for each in arguments))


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


class MissingTool(str):
    """A reason to decline that the user can mend, with the command that does. On a GPU, it is also logged once."""

    def __new__(cls, reason: str) -> Self:
        return super().__new__(cls, reason)


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Say that `name` is no known `kind` of thing, and which one was probably meant."""
    names = sorted(_clipped(each, LONGEST_NAME) for each in known)
    text = name if isinstance(name, str) else quoted(name)
    nearest = get_close_matches(text[:LONGEST_NAME].lower(), names, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"
    return f"unknown {kind} {quoted(name)}; {_clipped(hint, LONGEST_LINE // 2)}"


def quoted(value: object) -> str:
    """A short `repr`, however long or deeply nested the value is."""
    try:
        return _clipped(_brief.repr(value), 2 * LONGEST_NAME)
    except ValueError:  # Python prints no integer of more than 4300 digits
        return "a huge number"


def shortened(message: str) -> str:
    """`message` without the middle of any very long line. The ends stay, since they name the place and the cause."""
    lines = (_clipped(line, LONGEST_LINE) for line in message.split("\n"))
    return _clipped("\n".join(lines), LONGEST_MESSAGE)


def _clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2 - 2]}...{text[2 - most // 2 :]}"
