"""Comparing one tensor with the reference's."""

import torch
from torch import Tensor

from opreg.core.dtypes import FLOAT8
from opreg.core.errors import ParityError
from opreg.core.spec import Tolerance

ELEMENTS_AT_ONCE = 2**23
_SAME_SIZE_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: Tensor) -> Tensor:
    if tensor.itemsize not in _SAME_SIZE_INTEGER:
        tensor = torch.view_as_real(tensor)
    return tensor.view(_SAME_SIZE_INTEGER[tensor.itemsize])


def largest_error(name: str, actual: Tensor, expected: Tensor, tolerance: Tolerance | None) -> float:
    """Return the largest absolute error, or raise ParityError naming the worst element.

    No tolerance demands equal bits. NaN matches only NaN, whatever its payload. Integers do not round, so they get
    only `atol`.
    """
    if expected.is_complex():
        actual, expected = (torch.view_as_real(x.resolve_conj()) for x in (actual, expected))
    if tolerance and not expected.is_floating_point():
        tolerance = Tolerance(atol=tolerance.atol) if tolerance.atol >= 1 else None
    if torch.equal(bits(actual), bits(expected)):
        return 0.0
    shape = expected.shape
    actual, expected = (torch.atleast_1d(x).reshape(-1, shape[-1] if shape else 1) for x in (actual, expected))
    step = max(1, ELEMENTS_AT_ONCE // expected.shape[1])
    parts = list(zip(actual.split(step), expected.split(step), strict=True))
    floor = _root_mean_square([wanted for _, wanted in parts])
    largest, worst_excess, complaint = 0.0, 0.0, ""
    for number, (got, wanted) in enumerate(parts):
        error, allowed = _errors(got, wanted, tolerance, floor)
        largest = max(largest, error.max().item())
        excess, at = (error - allowed).flatten().max(dim=0)
        if excess > worst_excess:
            worst_excess = excess.item()
            index = [int(i) for i in torch.unravel_index(at + number * step * expected.shape[1], shape or (1,))]
            came, due, bound = (x.double().flatten()[at].item() for x in (got, wanted, allowed))
            limit = f"at most {bound:.3g} apart" if tolerance else "the same bits"
            complaint = f"{name}{index} is {came:.9g}, but the reference has {due:.9g} (allowed: {limit})"
    if complaint:
        raise ParityError(complaint)
    return largest


def _errors(got: Tensor, wanted: Tensor, tolerance: Tolerance | None, floor: float) -> tuple[Tensor, Tensor]:
    x, y = got.double(), wanted.double()
    agree = (bits(got) == bits(wanted)) | (x.isnan() & y.isnan())
    error = (x - y).abs().nan_to_num(nan=torch.inf, posinf=torch.inf).masked_fill(agree, 0)
    if tolerance is None:
        return error.clamp(min=1e-300).masked_fill(agree, 0), torch.zeros_like(error)  # -0.0 is not 0.0
    finite = y.nan_to_num(nan=0, posinf=0, neginf=0).abs()
    allowed = tolerance.atol + tolerance.rtol * finite.amax(dim=-1, keepdim=True).clamp(min=floor)
    if wanted.dtype in FLOAT8 and tolerance.rtol:  # a tolerated error may tip the quantisation by one step
        info = torch.finfo(wanted.dtype)
        allowed = allowed + info.eps * finite.clamp(min=info.smallest_normal)
    return error, allowed.expand_as(error)


def _root_mean_square(parts: list[Tensor]) -> float:
    squares = sum(part.double().nan_to_num(nan=0, posinf=0, neginf=0).square().sum().item() for part in parts)
    return float((squares / sum(part.numel() for part in parts)) ** 0.5)
