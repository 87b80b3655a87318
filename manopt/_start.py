"""Reading a starting point, and refusing one that is off its manifold."""

import torch
from torch import Tensor

from .manifolds import FixedRank, Manifold, Tucker
from .manifolds._host import has_values
from .manifolds._inputs import as_tensor, check_shape, no_autocast, tolerance, working_dtype
from .manifolds._linalg.products import safe_length
from .manifolds.base import Point
from .manifolds.geoopt import adapted
from .manifolds.low_rank.psd import _Factors
from .manifolds.product import flatten, leaves_of

_SINGLE = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def as_manifold(given: object) -> Manifold:
    """`given`, adapted if it is geoopt's. Raises unless it has what every user of one needs."""
    manifold = adapted(given)
    if not isinstance(manifold, Manifold):
        raise TypeError(f"manifold must be a Manifold such as Sphere(3), got {manifold!r}")
    for name in ("shape", "dim"):
        if not hasattr(type(manifold), name) and not hasattr(manifold, name):
            raise TypeError(f"manifold must have a {name}, but {type(manifold).__name__} has none")
    return manifold


def label(name: str, path: tuple[int | str, ...]) -> str:
    """How a part of a point is written in Python, such as `x['u'][0]`."""
    return name + "".join(f"[{key!r}]" for key in path)


def read_point(manifold: Manifold, x: Point, name: str, keep_graph: bool = False) -> list[Tensor]:
    """The tensors of `x`, checked for type and shape, on one device and by default detached."""
    tensors: list[Tensor] = []
    for (path, leaf), part in zip(leaves_of(manifold), flatten(manifold, x, name), strict=True):
        where = label(name, path) if path else name
        tensor = as_tensor(where, part, complex=leaf._complex)
        check_shape(where, tensor, leaf)
        if tensors and tensor.device != tensors[0].device:
            raise ValueError(
                f"{where} must be on {tensors[0].device} like the other parts, got {tensor.device}"
            )
        tensors.append(tensor.detach() if tensor.requires_grad and not keep_graph else tensor)
    return tensors


def admit(manifold: Manifold, tensors: list[Tensor], name: str) -> list[Tensor]:
    """The tensors of a start, which must be on the manifold up to single-precision rounding."""
    return [
        admit_tensor(leaf, tensor, label(name, path), "M.project(x)")
        for (path, leaf), tensor in zip(leaves_of(manifold), tensors, strict=True)
    ]


def first_iterate(manifold: Manifold, x: Tensor) -> Tensor:
    """Where a run with no state starts from the point `x`: as a rule, at `x` itself."""
    return manifold._of_full_rank(x) if isinstance(manifold, _Factors) and has_values(x) else x


def is_near(manifold: Manifold, x: Tensor, allowed: float) -> Tensor:
    """Whether all of `x` meets the manifold's constraint up to rounding, or up to `allowed`."""
    with no_autocast(x):
        near = manifold._defect(x.to(working_dtype(x.dtype))) <= max(allowed, tolerance(x.dtype))
    return (near | manifold.contains(x) if manifold._replaced else near).all()


def require_near(manifold: Manifold, x: Tensor, name: str, allowed: float) -> None:
    if has_values(x) and not is_near(manifold, x, allowed):
        admit_tensor(manifold, x, name, "M.project(x)")


def admit_tensor(manifold: Manifold, x: Tensor, name: str, cure: str) -> Tensor:
    """`x` itself if it is on the manifold, its projection if only rounding keeps it off."""
    if not has_values(x) or manifold.contains(x).all():
        return x
    if not x.isfinite().all():
        raise ValueError(f"{name} must be finite, but holds NaN or inf")
    if x.dtype in _SINGLE and manifold.contains(x.to(_SINGLE[x.dtype])).all():
        nearest: Tensor = manifold.project(x)
        return nearest
    raise ValueError(
        f"{name} is not on {manifold!r}: {_fault(manifold, x)}. Use {cure} to move it there."
    )


def _fault(manifold: Manifold, x: Tensor) -> str:
    """Why the finite `x` is off the manifold."""
    # Points of too low a rank are as near to the manifold as one likes, so a distance says nothing.
    if isinstance(manifold, (FixedRank, Tucker, _Factors)) and (fault := manifold._rank_fault(x)):
        return fault
    limit = manifold._limit(working_dtype(x.dtype))
    distance = distance_from(manifold, x)
    return f"its distance from the manifold is {distance:.3g}{limit and f' ({limit})'}"


def distance_from(manifold: Manifold, x: Tensor) -> float:
    """The Euclidean distance from the manifold of the furthest point in `x`."""
    distances = safe_length(x - manifold.project(x), len(manifold.shape))
    return distances.max().item() if distances.numel() else 0.0
