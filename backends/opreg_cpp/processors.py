"""The instruction sets that modules are built for. One that is built for a set runs on all the later ones too."""

import hashlib
import platform
import re
from collections.abc import Collection
from functools import cache
from itertools import takewhile
from pathlib import Path

NATIVE = "-march=native"
# Each with the compiler's flags that it adds to the one before.
X86_SETS = {
    "sse2": ("sse2",),
    "sse4": ("sse4.1", "sse4.2"),
    "avx2": ("avx2", "bmi2", "f16c", "fma"),
    "avx512": ("avx512f", "avx512bw", "avx512dq", "avx512vl"),
    "avx512_bf16": ("avx512bf16",),
    "amx": ("amx-tile", "amx-bf16"),
}


def runnable() -> tuple[str, ...]:
    """The targets whose modules this processor runs, the best first."""
    features = _features()
    if platform.machine() == "x86_64":
        return tuple(reversed(_complete_sets(features)))
    return (_own_target(),) if features else ()


def flags_for(macros: Collection[str]) -> list[str]:
    """For the best set that the compiler offers on this processor, by the macros that it defines for `NATIVE`."""
    if platform.machine() != "x86_64":
        return [NATIVE]
    flags = (f"-m{flag}" for name in _complete_sets(set(map(_plain, macros))) for flag in X86_SETS[name])
    return ["-march=x86-64", "-mtune=native", *flags]


def target_of(macros: Collection[str]) -> str:
    """By a build's macros. The user's flags may add a part of a later set, so this is the last of which any is used."""
    if platform.machine() != "x86_64":
        return _own_target()
    used = set(map(_plain, macros))
    return [name for name, parts in X86_SETS.items() if used.intersection(map(_plain, parts))][-1]


def _complete_sets(features: Collection[str]) -> list[str]:
    return list(takewhile(lambda name: all(_plain(part) in features for part in X86_SETS[name]), X86_SETS))


def _own_target() -> str:
    """Off x86, a module serves only processors with the very same features."""
    return "cpu_" + hashlib.sha256(repr(sorted(_features())).encode()).hexdigest()[:12]


@cache
def _features() -> frozenset[str]:
    """As Linux lists them."""
    cpuinfo = Path("/proc/cpuinfo")
    line = re.search(r"^(?:flags|Features)\s*:(.*)", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    return frozenset(map(_plain, line[1].split() if line else ()))


def _plain(name: str) -> str:
    """The same for the flag amx-bf16, the macro __AMX_BF16__ and Linux's amx_bf16."""
    return re.sub(r"[_.-]", "", name.lower())
