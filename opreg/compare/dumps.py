"""Reading a tensor from a raw little-endian dump, a .npy file or a safetensors file."""

import math
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError

import numpy
import safetensors
import torch
from torch import Tensor

from opreg.core.dtypes import FLOATS, dtype_name
from opreg.core.errors import InvalidInputError, unknown
from opreg.core.paths import expanded

MOST_ELEMENTS = 2**27  # the comparison holds about ten float32 copies
SAFETENSORS = ".safetensors"


def read(
    source: str, shape: Sequence[int] | None, dtype: torch.dtype | None, raw_dtype: torch.dtype | None = None
) -> Tensor:
    """`source` is a path; FILE.safetensors:NAME picks one of several tensors.

    Only a raw dump needs a shape, and `dtype` or else `raw_dtype`. The other kinds must agree with the first two.
    """
    file, _, name = source.rpartition(":")
    path, name = (Path(file), name) if file.lower().endswith(SAFETENSORS) else (Path(source), "")
    try:
        path = expanded(path)
        if path.is_dir():
            raise ValueError("it is a folder")
        if path.suffix.lower() == SAFETENSORS:
            tensor = _from_safetensors(path, name)
        else:
            tensor = (
                _from_npy(path, dtype) if path.suffix.lower() == ".npy" else _from_raw(path, shape, dtype or raw_dtype)
            )
        if tensor.dtype not in ([dtype] if dtype else FLOATS):
            needed = dtype_name(dtype) if dtype else "float32, float16 or bfloat16"
            raise ValueError(f"it holds {dtype_name(tensor.dtype)}, but {needed} is expected")
        if shape and tensor.dim() > 1 and _without_ones(tensor.shape) != _without_ones(shape):
            raise ValueError(f"its shape is {list(tensor.shape)}, but {list(shape)} is expected")
        if shape and tensor.numel() != math.prod(shape):
            raise ValueError(f"it has {tensor.numel()} elements, but {list(shape)} has {math.prod(shape)}")
    except (OSError, ValueError, TypeError, EOFError, safetensors.SafetensorError) as error:
        raise InvalidInputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    return tensor.reshape(shape) if shape else tensor


def _from_raw(path: Path, shape: Sequence[int] | None, dtype: torch.dtype | None) -> Tensor:
    size = path.stat().st_size
    if not (shape and dtype):
        raise ValueError("only .npy and .safetensors files describe themselves; a raw dump needs --shape and --dtype")
    if size != (expected := math.prod(shape) * dtype.itemsize):
        raise ValueError(f"{dtype_name(dtype)} {list(shape)} takes {expected} bytes, but the file has {size}")
    _check_size(shape)
    return _native(numpy.fromfile(path, f"<i{dtype.itemsize}")).view(dtype)


def _from_npy(path: Path, dtype: torch.dtype | None) -> Tensor:
    try:
        array = numpy.lib.format.open_memmap(path, mode="r")
    except (TokenError, SyntaxError, OverflowError, RecursionError):  # numpy lets these through
        raise ValueError("its header is damaged") from None
    _check_size(array.shape)
    if dtype == torch.bfloat16 and array.itemsize == 2 and array.dtype.kind in "uiV":  # numpy has no such type
        return _native(array.view("<i2") if array.dtype.kind == "V" else array).view(dtype)
    tensor = _native(array)
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def _from_safetensors(path: Path, name: str) -> Tensor:
    with safetensors.safe_open(path, "pt") as file:
        names = list(file.keys())
        if not name and len(names) != 1:
            raise ValueError(f"it holds {len(names)} tensors; name one, as in {path.name}:{min(names, default='NAME')}")
        if name and name not in names:
            raise ValueError(unknown("tensor", name, names))
        _check_size(file.get_slice(name or names[0]).get_shape())
        tensor: Tensor = file.get_tensor(name or names[0])
        return tensor


def _native(array: numpy.typing.NDArray[numpy.generic]) -> Tensor:
    return torch.from_numpy(numpy.array(array, dtype=array.dtype.newbyteorder("="), order="C"))


def _check_size(shape: Sequence[int]) -> None:
    if not 0 < math.prod(shape) <= MOST_ELEMENTS:
        raise ValueError(f"it has {math.prod(shape)} elements; the limits are 1 and {MOST_ELEMENTS}")


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
