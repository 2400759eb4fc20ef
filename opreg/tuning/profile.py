"""Writing a tuned profile. It is a config file, so `opreg.config.sources` reads it."""

import os
import shutil
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

import tomli_w
import torch

from opreg.config.schema import FORMAT_VERSION, ConfigFile, MadeOn, Rule
from opreg.config.sources import read_profile
from opreg.core import machine
from opreg.core.errors import ConfigError
from opreg.runtime.dispatch.state import state


def versions() -> dict[str, str]:
    """Those of opreg, torch and what each backend is built on."""
    found = {"opreg": metadata.version("opreg"), "torch": str(torch.__version__)}
    for name, backend in state.catalog.backends().items():
        if backend.version and not backend.failure:
            with suppress(Exception):  # what is not installed has no version
                found.setdefault(name, str(backend.version()))
    return found


def reserve(path: Path) -> None:
    """Fail now, not after minutes of timing, if no profile can be written at `path`."""
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path}: not a regular file; name a file, such as profile.toml")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def save(path: Path, device: torch.device, rules: Sequence[Rule], tuned: Collection[tuple[str, str]]) -> Path | None:
    """Write the profile, all or nothing. Return where a copy of the file that it replaces now lies.

    `tuned` holds the (operator, dtype) pairs that were measured. An earlier profile of the same hardware
    keeps its rules for the others, and any other keys.
    """
    made_on = MadeOn(device=device.type, hardware=machine.hardware(device), versions=versions())
    keys: dict[str, Any] = {}
    if earlier := _profile_of(made_on.hardware, path):
        rules = [*rules, *(rule for rule in earlier.rules if (rule.op, rule.dtype) not in tuned)]
        keys = earlier.model_dump(exclude_unset=True, exclude={"version", "made_on", "rules"})
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(_text(keys, made_on, rules))
            file.flush()
            os.fsync(file.fileno())
        kept = Path(shutil.copy(path, _backup(made_on.hardware, path))) if path.exists() else None
        draft.replace(path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)
    return kept


def _profile_of(hardware: str, path: Path) -> ConfigFile | None:
    with suppress(ConfigError):
        found = read_profile(path, state.catalog.names())
        return found if found.made_on and found.made_on.hardware == hardware else None
    return None


def _backup(hardware: str, path: Path) -> Path:
    """It may replace only a profile of this hardware, since a later profile took over what still held of that."""
    names = (Path(f"{path}.old{f'.{number}' if number else ''}") for number in count())
    return next(name for name in names if not name.exists() or _profile_of(hardware, name))


def _text(keys: dict[str, Any], made_on: MadeOn, rules: Sequence[Rule]) -> str:
    tables = {"made_on": made_on.model_dump(), "rules": [rule.model_dump(exclude_defaults=True) for rule in rules]}
    text = tomli_w.dumps({"version": FORMAT_VERSION} | keys | tables)
    return f"# Written by `opreg tune`. It applies only to the hardware under [made_on].\n{text}"
