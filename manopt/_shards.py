"""Tensors that may be sharded over processes (`DTensor`), as FSDP2 leaves them."""

import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor


def is_sharded(a: Tensor) -> bool:
    # Slow to import, and no DTensor exists unless somebody has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(a, module.DTensor)


def cuts(a: Any, axes: Collection[int]) -> bool:
    """Whether `a` is sharded along one of these axes."""
    return is_sharded(a) and any(getattr(place, "dim", None) in axes for place in a.placements)


def local(a: Any) -> Tensor:
    """This process's part of `a`, as a plain tensor that shares its memory."""
    if type(a) is Tensor and not a.requires_grad:
        return a
    part: Tensor = a.detach()
    if type(part) is Tensor:
        return part
    return a.to_local().detach() if is_sharded(a) else part.as_subclass(Tensor)


def whole(a: Any) -> Tensor:
    """All of `a` as a plain tensor. Every process must ask."""
    return local(a.detach().full_tensor() if is_sharded(a) else a)


def part_of(value: Tensor, like: Any, source: int | None = None) -> Tensor:
    """This process's part of `value`, sharded like `like`: from its own copy, or the `source`'s."""
    if not is_sharded(like):
        return value
    return local(_distribute(value, like.device_mesh, like.placements, source)).clone()


def assign(target: Any, value: Tensor) -> None:
    """Write into `target` its part of `value`."""
    local(target).copy_(part_of(value, target))


def placed_like(a: Any, like: Any) -> Tensor:
    """`a`, sharded as `like` is; this sums a gradient that is still partial."""
    differs = is_sharded(a) and a.placements != like.placements
    placed: Tensor = a.redistribute(placements=like.placements) if differs else a
    return placed


def zeros(like: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros that are sharded as `like` is, along the axes that they have in full."""
    if shape == like.shape:
        return torch.zeros_like(like.detach() if is_sharded(like) else local(like), dtype=dtype)
    plain = torch.zeros(shape, dtype=dtype, device=like.device)
    if not is_sharded(like):
        return plain
    from torch.distributed.tensor import Replicate

    reduced = [axis for axis, size in enumerate(shape) if size != like.shape[axis]]
    places = [Replicate() if getattr(p, "dim", None) in reduced else p for p in like.placements]
    return _distribute(plain, like.device_mesh, places)


def everywhere(flag: Tensor, meshes: Collection[Any]) -> Tensor:
    """Whether each entry of `flag` is true in every process of these meshes. All must ask."""
    for mesh in meshes:
        votes = flag.to(mesh.device_type, torch.int32)
        for group in mesh.get_all_groups():
            torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MIN, group)
        flag = votes.to(flag)
    return flag


def _distribute(value: Tensor, mesh: Any, placements: Any, source: int | None = None) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.contiguous(), mesh, placements, src_data_rank=source)
