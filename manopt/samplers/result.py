"""The draws, and how the chains fared."""

from dataclasses import dataclass

from torch import Tensor

from ..manifolds.base import Point


@dataclass(frozen=True, eq=False, repr=False)
class SampleResult:
    """What `sample` returns. Every figure leaves out the warm-up."""

    #: Of shape (chains, draws, *point); on a `Product`, a tuple or dict of such tensors.
    samples: Point
    #: What the caller's function gave at each draw, under either measure; of shape (chains, draws).
    log_density: Tensor
    #: For each chain, the share of its trajectories that it accepted.
    acceptance: Tensor
    #: For each chain, the number of its trajectories that diverged, and so were rejected.
    divergences: Tensor
    #: The mean number of leapfrog steps a draw, each of which is one gradient of all chains.
    steps: float
    #: Where the chains ended, laid out as `x0` is.
    x: Point
    #: What went wrong and what to do about it; empty if the sampler saw nothing.
    message: str

    def __repr__(self) -> str:
        chains, draws = self.log_density.shape
        summary = (
            f"SampleResult(chains={chains}, draws={draws}, "
            f"acceptance={self.acceptance.mean():.2f}, divergences={int(self.divergences.sum())}, "
            f"steps={self.steps:.1f})"
        )
        return f"{summary}\n{self.message}" if self.message else summary
