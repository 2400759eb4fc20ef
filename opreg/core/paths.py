"""Paths that a user names, in a config or in the environment."""

# ruff: noqa: PTH110, PTH111, PTH117  os.path answers where pathlib raises, as for a name that is too long

import os
from contextlib import suppress
from pathlib import Path

from opreg.core.errors import ConfigError, quoted

_working_folders: list[Path] = []  # that at import, then each in which a relative path was found
with suppress(OSError):  # it may have been deleted
    _working_folders.append(Path.cwd())


def expanded(path: str | os.PathLike[str]) -> Path:
    """`path` with its leading ~ replaced. Raises ConfigError if it cannot name a file."""
    text = os.fspath(path)
    try:
        if b"\0" in os.fsencode(text):
            raise ConfigError(f"the path {quoted(text)} holds a NUL character")
        return Path(text).expanduser()
    except UnicodeError:
        raise ConfigError(f"the path {quoted(text)} holds a character that no file name can") from None
    except RuntimeError:
        raise ConfigError(f"the path {quoted(text)} starts in a home folder that is unknown here") from None


def located(path: str) -> str | None:
    """The absolute path of a file, if it exists. A relative one is still found after the process changes folder."""
    path = os.path.expanduser(path)
    if os.path.isabs(path):
        return path if os.path.exists(path) else None
    if os.path.exists(path) and Path.cwd() not in _working_folders:
        _working_folders.append(Path.cwd())
    return next(filter(os.path.exists, (str(folder / path) for folder in _working_folders)), None)
