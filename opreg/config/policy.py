"""The configuration in force: its sources, nearest first, and the order of backends that they give."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from opreg.config.schema import NO_PROFILE, Config, ConfigFile, MadeOn, Names
from opreg.config.sources import locate, read_built_in_rules, read_environment, read_file, read_profile
from opreg.core import machine
from opreg.core.call import Phase
from opreg.core.errors import ConfigError
from opreg.core.paths import expanded

log = logging.getLogger("opreg")
BUILT_IN = "the built-in order"
_DEFAULTS = Config()
_WARNING = threading.Lock()  # so that threads which start together warn once


@dataclass(frozen=True)
class Source:
    name: str
    config: Config
    _fits: dict[torch.device, bool] = field(default_factory=dict)

    @property
    def made_on(self) -> MadeOn | None:
        return self.config.made_on if isinstance(self.config, ConfigFile) else None

    def applies_to(self, device: torch.device) -> bool:
        """A tuned profile holds only for the hardware that it was made on."""
        if self.made_on is None:
            return True
        if device.type != torch.device(self.made_on.device).type or machine.missing_device(device):
            return False
        with _WARNING:
            if device not in self._fits:
                there, here = self.made_on.hardware, machine.hardware(device)
                self._fits[device] = here == there
                if here != there:
                    message = "opreg: not using %s: it was tuned on %s, and this is %s; run `opreg tune`"
                    log.warning(message, self.name, there, here)
            return self._fits[device]


class Policy:
    """Each key has the value that the nearest source gives it."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources

    def on(self, device: torch.device) -> "Policy":
        return Policy([source for source in self.sources if source.applies_to(device)])

    def __getitem__(self, key: str) -> Any:
        source = self._setter(key)
        return getattr(source.config if source else _DEFAULTS, key)

    def origin(self, key: str) -> str:
        source = self._setter(key)
        return source.name if source else "default"

    def preferred(
        self,
        op: str,
        device: torch.device,
        dtype: torch.dtype,
        tokens: int,
        phase: Phase | None = None,
        leaders: Sequence[str] = (),
    ) -> dict[str, str]:
        """The backends and variants that the config moves to the front, in order, each with the source that does so.

        Within a source its first matching rule comes before its `prefer`. The nearest `prefer` hides
        those farther off and, when strict, their rules too. The built-in rules never count as strictly preferred, and
        move nobody ahead of `leaders`.
        """
        order: dict[str, str] = {}
        setter = self._setter("prefer")
        for source in self.sources:
            if source.name == BUILT_IN and self["strict"]:
                break
            rules = (
                rule for rule in source.config.rules if rule.covers(op, device, dtype) and rule.fits(tokens, phase)
            )
            if rule := next(rules, None):
                order |= {name: BUILT_IN for name in leaders if source.name == BUILT_IN and name not in order}
                origin = f"a rule in {source.name}" + (f" ({rule.basis})" if rule.basis else "")
                order |= {name: origin for name in rule.prefer if name not in order}
            if source is setter:
                order |= {name: f"prefer in {source.name}" for name in source.config.prefer if name not in order}
                if self["strict"]:
                    break
        return order

    def depends_on_size(self, op: str, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether `preferred` looks at the tokens or the phase."""
        rules = (rule for source in self.sources for rule in source.config.rules)
        return any(rule.depends_on_size and rule.covers(op, device, dtype) for rule in rules)

    def built_in(self) -> "Policy":
        """What holds where nothing is configured."""
        return Policy([source for source in self.sources if source.name == BUILT_IN])

    def _setter(self, key: str) -> Source | None:
        return next((source for source in self.sources if key in source.config.model_fields_set), None)


class Scope:
    """A nest of `registry.use` blocks. Equal nests are one object, so they share remembered choices."""

    def __init__(self, sources: tuple[Source, ...] = ()) -> None:
        self.sources = sources
        self._inner: dict[str, Scope] = {}

    def inner(self, overrides: Config) -> "Scope":
        fresh = Scope((Source("registry.use", overrides), *self.sources))
        return self._inner.setdefault(overrides.model_dump_json(exclude_unset=True), fresh)


class Settings:
    """What the environment, the config file and tuned profiles say. Each is read once."""

    def __init__(self, path_or_name: str | os.PathLike[str] | None, names: Callable[[], Names]) -> None:
        environment, named = read_environment(names())
        self._names = names
        self._sources = [Source("the environment", environment)]
        self._built_in = Source(BUILT_IN, read_built_in_rules(names()))
        self._profiles: dict[str | None, list[Source]] = {}
        if (file := named if path_or_name is None else path_or_name) is not None:
            path = locate(file)
            self._sources.append(Source(str(path), read_file(path, names())))

    def policy(self, scope: Scope) -> Policy:
        sources = [*scope.sources, *self._sources]
        profile = Policy(sources)["profile"]
        if profile not in self._profiles:
            self._profiles[profile] = self._read_profile(profile)
        return Policy([*sources, *self._profiles[profile], self._built_in])

    def _read_profile(self, named: str | None) -> list[Source]:
        if named == NO_PROFILE or (named is None and not _has_default_profile()):
            return []
        try:
            path = profile_path(named)
            return [Source(str(path), read_profile(path, self._names()))]
        except ConfigError as error:
            log.warning("opreg: not using the tuned profile %s; run `opreg tune` for a new one", error)
            return []


def profile_path(named: str | None) -> Path:
    """Where the tuned profile lies, given the value of the key `profile`."""
    return machine.default_profile() if named in (None, NO_PROFILE) else expanded(str(named))


def _has_default_profile() -> bool:
    try:
        return machine.default_profile().exists()
    except (ConfigError, OSError):  # no home folder, or one that this user may not enter
        return False
