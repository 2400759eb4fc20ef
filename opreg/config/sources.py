"""Reading a config from the environment or from a file."""

import os
import re
import tomllib
from difflib import get_close_matches
from importlib import resources
from pathlib import Path

from opreg.config.schema import FORMAT_VERSION, NO_PROFILE, Config, ConfigFile, Names, parse
from opreg.core.errors import ConfigError, quoted, unknown
from opreg.core.machine import variable
from opreg.core.paths import expanded

LARGEST_FILE = 2**20  # characters
MOST_DOTS = 64  # in a line; the time and memory that tomllib takes grow with the square of a dotted key's depth
_SETTABLE = [key for key in Config.model_fields if key != "rules"]
VARIABLES = [f"OPREG_{key.upper()}" for key in ("config", "cache_dir", *_SETTABLE)]
_DOTS = re.compile(r"\.+")  # a run of them, as in a comment's ruler, counts once


def read_environment(names: Names) -> tuple[Config, str | None]:
    """The keys that the environment sets, and the file that it names."""
    for name in (name.upper() for name in os.environ):
        # Only near misses are errors: others use the prefix too, as Kubernetes does for a service.
        if name.startswith("OPREG_") and name not in VARIABLES:
            nearest = get_close_matches(name, VARIABLES, n=1, cutoff=0.88)
            if nearest:
                raise ConfigError(f"environment: unknown variable {name}; did you mean {nearest[0]}?")
    keys = {key: value for key in _SETTABLE if (value := variable(f"OPREG_{key.upper()}"))}
    return parse(Config, keys, "environment (OPREG_*)", names), variable("OPREG_CONFIG")


def read_built_in_rules(names: Names) -> Config:
    """Without the backends that are absent, as when their import has failed."""
    rules = tomllib.loads(locate("architectures").read_text(encoding="utf-8"))["rules"]
    rules = [rule | {"prefer": [name for name in rule["prefer"] if name in names.backend]} for rule in rules]
    return parse(Config, {"rules": [rule for rule in rules if rule["prefer"]]}, "architectures.toml", names)


def locate(path_or_name: str | os.PathLike[str]) -> Path:
    """A bare name is one of the files that ship with opreg; anything else is a path."""
    if isinstance(path_or_name, str) and path_or_name.replace("-", "_").isidentifier():
        ready = {path.stem: path for path in Path(str(resources.files("opreg_configs"))).glob("*.toml")}
        name = path_or_name.lower().replace("_", "-")
        if name not in ready:
            raise ConfigError(f"{unknown('config', path_or_name, ready)} (a path needs a '/' or '.toml')")
        return ready[name]
    return expanded(path_or_name).absolute()


def read_file(path: Path, names: Names) -> ConfigFile:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(LARGEST_FILE + 1)
        if len(text) > LARGEST_FILE:
            raise ConfigError(f"{path}: a config may have at most {LARGEST_FILE} characters")
        _check_depth(path, text)
        keys = tomllib.loads(text)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid TOML: {error}") from None
    if isinstance(version := keys.get("version"), int) and version > FORMAT_VERSION:
        raise ConfigError(f"{path}: version {quoted(version)} needs a newer opreg; this one reads {FORMAT_VERSION}")
    config = parse(ConfigFile, keys, str(path), names)
    if config.profile and config.profile != NO_PROFILE:  # relative to the file that names it
        try:
            return config.model_copy(update={"profile": str(path.parent / expanded(config.profile))})
        except ConfigError as error:
            raise ConfigError(f"{path}: profile: {error}") from None
    return config


def _check_depth(path: Path, text: str) -> None:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.lstrip().startswith("#") and len(_DOTS.findall(line)) > MOST_DOTS:
            raise ConfigError(f"{path}: line {number} has more than {MOST_DOTS} dots, and no key is nested that deeply")


def read_profile(path: Path, names: Names) -> ConfigFile:
    profile = read_file(path, names)
    if profile.made_on is None:
        raise ConfigError(f"{path}: it has no [made_on] table")
    return profile
