"""Writing a tuned profile. It is a config file, so `opreg.config.sources` reads it."""

import json
import os
import shutil
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

from opreg.config.schema import FORMAT_VERSION, MadeOn, Rule
from opreg.config.sources import read_profile
from opreg.core import machine
from opreg.core.errors import ConfigError
from opreg.runtime.state import state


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
    keeps its rules for the others.
    """
    made_on = MadeOn(device=device.type, hardware=machine.hardware(device), versions=versions())
    with suppress(ConfigError):
        earlier = read_profile(path, state.catalog.names())
        if earlier.made_on and earlier.made_on.hardware == made_on.hardware:
            rules = [*rules, *(rule for rule in earlier.rules if (rule.op, rule.dtype) not in tuned)]
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(_text(made_on, rules))
            file.flush()
            os.fsync(file.fileno())
        kept = Path(shutil.copy(path, f"{path}.old")) if path.exists() else None
        draft.replace(path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)
    return kept


def _text(made_on: MadeOn, rules: Sequence[Rule]) -> str:
    tables = [
        f"# Written by `opreg tune`. It applies only to the hardware below.\nversion = {FORMAT_VERSION}",
        _table("[made_on]", made_on.model_dump(exclude={"versions"})),
        _table("[made_on.versions]", made_on.versions),
        *(_table("[[rules]]", rule.model_dump(exclude_defaults=True)) for rule in rules),
    ]
    return "\n\n".join(tables) + "\n"


def _table(header: str, keys: dict[str, str]) -> str:
    def literal(value: object) -> str:  # JSON's strings, integers and arrays are TOML's too
        return json.dumps(value, ensure_ascii=False)

    bare = (key if key.isascii() and key.isidentifier() else literal(key) for key in keys)
    return "\n".join([header, *(f"{k} = {literal(v)}" for k, v in zip(bare, keys.values(), strict=True))])
