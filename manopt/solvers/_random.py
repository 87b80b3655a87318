"""Random numbers for probes, which are the same in every run and leave the user's alone."""

import functools

import numpy as np
import torch

from ._arrays import Array


def fixed_generator(seed: int = 0) -> torch.Generator:
    # Far from the seeds that people choose: a probe equal to a random point has no tangent part.
    return torch.Generator().manual_seed(seed + 0x5DEECE66D)


@functools.lru_cache(32)
def fixed_normals(seed: int, shape: tuple[int, ...]) -> Array:
    """They are kept, since seeding takes longer than a small step. Do not write into them."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def seeded_from(generator: torch.Generator | None) -> torch.Generator:
    """A CPU generator of our own, seeded by one draw from the user's or from torch's."""
    device = generator.device if generator else "cpu"
    return fixed_generator(int(torch.randint(2**62, (), generator=generator, device=device)))
