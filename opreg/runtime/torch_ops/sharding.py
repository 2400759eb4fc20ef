"""Calls on DTensors. Heads are independent, so each rank runs the operator on its own, with no communication."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from opreg.core.call import map_tensors, named_tensors
from opreg.core.errors import InvalidInputError
from opreg.core.spec import Arguments, OpSpec


def is_sharded(arguments: Arguments) -> bool:
    """Asked without importing torch.distributed.tensor, which takes a second."""
    return any(isinstance(value, Tensor) and hasattr(value, "placements") for value in arguments.values())


def call(operator: Callable[..., Any], spec: OpSpec, arguments: Arguments) -> Any:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    primary = arguments[spec.primary]
    if spec.head_dims is None:
        raise InvalidInputError(f"{spec.name} takes no DTensor; pass each rank's to_local()")
    if not isinstance(primary, DTensor):
        raise InvalidInputError(f"{spec.name}: {spec.primary} is a plain tensor among DTensors, but must be one too")
    mesh, head_dims = primary.device_mesh, spec.head_dims(arguments)
    is_split = [not placement.is_replicate() for placement in primary.placements]
    ranks = 1
    for dim, splits in enumerate(is_split):
        ranks *= mesh.size(dim) if splits else 1

    def placements(name: str, tensor: Tensor) -> tuple[Any, ...]:
        has_heads = name in head_dims and tensor.dim() > 0
        return tuple(
            Shard(head_dims[name] % tensor.dim()) if splits and has_heads else Replicate() for splits in is_split
        )

    for name, tensor in named_tensors(arguments):
        heads = tensor.shape[head_dims[name]] if name in head_dims and tensor.dim() > 0 else 1
        # One head, or none, serves every rank.
        needed = placements(name, tensor) if heads > 1 or name == spec.primary else (Replicate(),) * mesh.ndim
        came = tensor.placements if isinstance(tensor, DTensor) else (Replicate(),) * mesh.ndim
        if isinstance(tensor, DTensor) and tensor.device_mesh != mesh:
            raise InvalidInputError(f"{spec.name}: {name} is on another device mesh than {spec.primary}")
        if came != needed:
            raise InvalidInputError(
                f"{spec.name}: {name} is placed as {came}, but must be {needed}: only heads are sharded"
            )
        if (heads > 1 or name == spec.primary) and heads % ranks:
            raise InvalidInputError(f"{spec.name}: the heads of {name} do not divide evenly among {ranks} ranks")

    def local(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        # Each rank finds only its own heads' share of a replicated tensor's gradient.
        shares = [
            Partial() if splits and own.is_replicate() else own
            for splits, own in zip(is_split, tensor.placements, strict=True)
        ]
        return tensor.to_local(grad_placements=shares)

    def whole(name: str, result: Tensor | None) -> Any:
        if result is None or name in spec.destinations(arguments):
            return None if result is None else arguments[name]
        like = arguments.get(name)
        if like is not None and not isinstance(like, DTensor):
            return result
        return DTensor.from_local(result, mesh, placements(name, result) if like is None else like.placements)

    results = operator(**map_tensors(local, arguments))
    if isinstance(results, tuple):
        return tuple(whole(spec.results[number], result) for number, result in enumerate(results[: len(spec.results)]))
    return None if results is None else whole(spec.results[0], results)
