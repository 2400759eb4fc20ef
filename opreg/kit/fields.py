"""From the signature of a kernel in Python to the struct that its C++ side reads. binding.h has the reader."""

import inspect
import math
import typing
from types import NoneType

from torch import Tensor

from opreg.core.errors import ConfigError

# What a parameter may be annotated with: the field's type in C++, and the method of `Reader` that fills it.
FIELDS = {
    Tensor: ("Tensor", "tensor"),
    Tensor | None: ("Tensor", "optional_tensor"),
    bool: ("bool", "boolean"),
    int: ("int64_t", "integer"),
    int | None: ("std::optional<int64_t>", "optional_integer"),
    float: ("double", "real"),
    float | None: ("std::optional<double>", "optional_real"),
    float | Tensor | None: ("RealOrTensor", "real_or_tensor"),
}

_HEADER = """// Generated from a signature in Python.
#pragma once

#include "binding.h"

namespace opreg {{

struct Arguments {{
{members}
}};

inline Arguments read_arguments(const Reader& reader) {{
  reader.expect_count({fewest}, {most});
  Arguments arguments{{}};
{reads}
  return arguments;
}}

}}  // namespace opreg
"""


def header_of(signature: type) -> str:
    """The text of arguments.h for the parameters of `signature.__call__`."""
    stub = vars(signature).get("__call__") if isinstance(signature, type) else None
    if stub is None:
        raise ConfigError(f"a kernel's signature must be a class that defines __call__, not {signature!r}")
    annotations = typing.get_type_hints(stub)
    _, *parameters = inspect.signature(stub).parameters.values()
    members, reads = [], []
    for index, parameter in enumerate(parameters):
        name, annotation = parameter.name, annotations.get(parameter.name)
        if fault := _fault(parameter, annotation):
            raise ConfigError(f"{signature.__name__}: the parameter {name} {fault}")
        kind, method = FIELDS[annotation]
        read = f'arguments.{name} = reader.{method}({index}, "{name}");'
        if parameter.default is parameter.empty:
            members.append(f"  {kind} {name};")
            reads.append(f"  {read}")
        else:
            members.append(
                f"  {kind} {name} = {'{}' if parameter.default is None else str(parameter.default).lower()};"
            )
            reads.append(f"  if (reader.count() > {index}) {read}")
    fewest = sum(parameter.default is parameter.empty for parameter in parameters)
    return _HEADER.format(members="\n".join(members), reads="\n".join(reads), fewest=fewest, most=len(parameters))


def _fault(parameter: inspect.Parameter, annotation: object) -> str | None:
    if parameter.kind != parameter.POSITIONAL_ONLY:
        return "must be positional-only: end the list with /"
    if annotation not in FIELDS:
        return f"must be annotated with one of {', '.join(map(inspect.formatannotation, FIELDS))}"
    default, types = parameter.default, typing.get_args(annotation) or (annotation,)
    if default is parameter.empty or (default is None and NoneType in types):
        return None
    is_number = type(default) in types or (type(default) is int and float in types)
    if is_number and Tensor not in types and math.isfinite(default):
        return None
    return f"cannot default to {default!r}"
