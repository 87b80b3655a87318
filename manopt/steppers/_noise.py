"""Normal noise that is a function of a seed, which a state carries from step to step.

Unlike a generator's, it is the same in compiled code, in every replica, and after a checkpoint.
The bits are those of SplitMix64 (Steele, Lea and Flood, 2014), in arithmetic that wraps round.
"""

import hashlib
import math

import torch
from torch import Tensor

from ..manifolds._diffusion import Diffusion
from ..manifolds._inputs import real_dtype

#: The key of the seed in a state.
SEED = "seed"
_SEEDS = 2**62
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def drawn_seed(device: torch.device | str) -> Tensor:
    """A seed from torch's own generator."""
    return torch.randint(_SEEDS, (), device=device)


def derived_seed(root: int, *place: int | str) -> int:
    """The seed of the tensor at this place in a run that has the seed `root`."""
    digest = hashlib.sha256(repr((root, *place)).encode()).digest()
    return int.from_bytes(digest, "little") % _SEEDS


def successor(seed: Tensor) -> Tensor:
    return (seed + _GOLDEN % _SEEDS) & (_SEEDS - 1)


class Noise:
    """`context.noise` for one step at `x`."""

    def __init__(self, diffusion: Diffusion, x: Tensor, seed: Tensor | None, unit: float) -> None:
        self.diffusion, self.x, self.seed, self.draws = diffusion, x, seed, 0
        #: The factor that a weight or scale puts on the rule's gradient, and again on its step.
        self.unit = unit

    def __call__(self) -> Tensor:
        if self.seed is None:
            raise TypeError("context.noise needs a rule whose property draws_noise is true")
        self.draws += 1
        return self.diffusion.noise(self.x, normal(self.seed, self.draws - 1, self.x))

    def spare(self, count: int) -> Tensor:
        """`count` standard normal arrays like `x`, which are independent of all the vectors."""
        assert self.seed is not None
        return normal(~self.seed, 0, self.x.expand(count, *self.x.shape))


def normal(seed: Tensor, draw: int, like: Tensor) -> Tensor:
    """The seed's array number `draw`, in which every real number is standard normal."""
    dtype = real_dtype(like)
    shape = (*like.shape, 2) if like.is_complex() else like.shape
    size = math.prod(shape)
    places = torch.arange(draw * size, (draw + 1) * size, device=like.device)
    bits = _mixed((places + _mixed(seed.clone())) * _GOLDEN)
    digits = 53 if dtype == torch.float64 else 24
    uniform = ((bits >> (64 - digits)).to(dtype) + 0.5) * 2.0 ** (1 - digits)  # In (−1, 1).
    entries = (uniform.erfinv() * math.sqrt(2)).view(shape)
    return torch.view_as_complex(entries) if like.is_complex() else entries


def _mixed(z: Tensor) -> Tensor:
    """The hash, in place. Its last round is left out, which would change only the low bits."""
    for shift, factor in _ROUNDS:
        z ^= (z >> shift) & (2 ** (64 - shift) - 1)
        z *= factor
    return z
