"""Langevin steps near a boundary that lies at a finite distance.

Where the density in an entry or eigenvalue x goes as x^(α − 1), the distance √x is a Bessel process
whose drift is a multiple of (α − ½) / √x. An explicit step near 0 is then far too long. For α < ½
that happens so often that no rate gives the right law.
"""

import torch
from torch import Tensor

from ..manifolds._diffusion import Diffusion
from ..manifolds._linalg.factorisations import eigh
from ..manifolds._linalg.products import matmul, row_dot
from ..manifolds.cones._bures import BuresWasserstein
from ._noise import Noise

# The explicit step serves an entry that is above this multiple of temperature · rate, or that the
# drift changes by less than this share. Either way it gets a small α right to about 0.003.
_NEAR, _STIFF = 16, 1 / 32
# An α that is below ½ by less than this may come from the rounding of the gradient.
_ROUNDING = 0.01
# Where several entries are small at once, a sound drift too may cross the boundary, but not so far.
_FAR = 10


def on_simplex(noise: Noise, g: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
    """Which points need the step of a squared Bessel process with α held fixed, and that step.

    `g` is the gradient of minus the log density in the volume, and `time` is temperature · rate.
    Independent processes dxᵢ = αᵢ dt + √(2xᵢ) dW, scaled to the sum 1, are the Langevin diffusion.
    Their transition is exact for any αᵢ > 0, as Baker, Fearnhead, Fox and Nemeth (2018) use it.
    """
    x, motion = noise.x, noise.diffusion.motion
    limits = torch.finfo(x.dtype)
    slope = motion.decode(x, g)
    stiff = ((x < _NEAR * time) & (time * slope.abs() > _STIFF * x)).any(-1, keepdim=True)
    # The volume is Dirichlet(½, …, ½). Away from the boundary α may be negative, and shrinks x.
    alpha = (1 - x.shape[-1] * x) / 2 - slope
    start = x * (time * alpha.clamp_max(0) / x).exp()
    y = _squared_bessel(start, alpha.clamp_min(limits.eps), time, noise.spare(6))
    # The floors keep a gradient such as 1 / x finite, and the sum root + step / 2 from being 0.
    root = x.sqrt()
    end = y.clamp_min(limits.tiny**0.5).sqrt().maximum(16 * limits.eps * root)
    tangent = 2 * root * (end / row_dot(end, root) - root)
    return stiff, motion.encode(x, tangent)


def _squared_bessel(x: Tensor, alpha: Tensor, time: Tensor, z: Tensor) -> Tensor:
    """time · Gamma(α + N) with N Poisson of mean x / time, from six standard normal arrays.

    If the first arrival of the Poisson process comes in time, what it and the later ones add is
    a noncentral χ² with two degrees of freedom.
    """
    waits = -torch.special.log_ndtr(z[:3])  # These are standard exponential.
    # Wilson and Hilferty's cube, with its mean made exact, serves from the shape 2 on.
    # And Gamma(α) is Gamma(α + 1) times a uniform number to the power 1 / α.
    c = 1 / (9 * (alpha + 2))
    gamma = (alpha + 2) * (1 - c + c.sqrt() * z[3]).abs() ** 3 / (1 - c**3)
    gamma = gamma * (-waits[0] / (alpha + 1) - waits[1] / alpha).exp()
    rest = x - time * waits[2]
    centre, spread = rest.relu().sqrt(), (time / 2).sqrt()
    arrivals = (centre + spread * z[4]).square() + (spread * z[5]).square()
    return torch.addcmul(arrivals.where(rest > 0, 0), time, gamma)


def tamed_share(walk: Diffusion, x: Tensor, g: Tensor, time: Tensor) -> Tensor:
    """The share of the drift that moves a point near the boundary no further than the noise does.

    It is NaN for a drift far across the boundary, which has α < ½: there taming leaves a large
    bias at any useful rate. `g` and `time` are as in `on_simplex`.
    """
    slope = walk.motion.decode(x, g)
    if isinstance(walk.own, BuresWasserstein):
        values, vectors = eigh(x.detach())
        slopes = (vectors.conj() * matmul(slope, vectors)).sum(-2, keepdim=True).real
        # A quarter of an eigenvalue diffuses as an entry does under the Fisher metric.
        x, slope = values.unsqueeze(-2) / 4, slopes / 4
    x = x.clamp_min(torch.finfo(x.dtype).tiny)
    # The drift of √x towards 0, over the sum of √x and the noise's length.
    ratio = (time * slope / 2 / (x + time.sqrt() * x.sqrt())).where(x < time, 0).detach()
    ratio = ratio.masked_fill((ratio > _FAR) & (slope > _ROUNDING), torch.nan)
    return 1 / ratio.abs().amax((-2, -1), keepdim=True).clamp_min(1)
