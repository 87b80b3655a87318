"""The same Riemannian Adam, run by the peer libraries."""

import geoopt
import torch
from pogo import POGO
from pogo.base import VectorAdam

import manopt

# The peer with our metric, whose iterates are therefore comparable with ours.
SAME_METRIC = "geoopt"


def geoopt_manifolds(manifold):
    if isinstance(manifold, manopt.Sphere):
        return {SAME_METRIC: geoopt.Sphere()}
    variants = {SAME_METRIC: geoopt.EuclideanStiefel()}
    if manifold.n <= 512:  # The canonical variant solves an n × n system, and only loses beyond.
        variants["geoopt, canonical"] = geoopt.CanonicalStiefel()
    return variants


def geoopt_adam(starts, manifold, lr):
    parameters = [geoopt.ManifoldParameter(x.clone(), manifold=manifold) for x in starts]
    return parameters, geoopt.optim.RiemannianAdam(parameters, lr=lr)


def pogo_adam(starts, lr):
    """POGO wants a batch axis, and stays only near the manifold."""
    parameters = [torch.nn.Parameter(x.reshape(-1, *x.shape[-2:]).clone()) for x in starts]
    return parameters, POGO(parameters, VectorAdam(), lr, rows=False)
