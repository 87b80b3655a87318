"""The same Riemannian Adam, run by the peer libraries."""

import importlib
import importlib.util
from importlib.metadata import PackageNotFoundError, version

import torch

import manopt

geoopt, pogo = (
    importlib.util.find_spec(name) and importlib.import_module(name) for name in ("geoopt", "pogo")
)

# The peer with our metric, whose iterates are therefore comparable with ours.
SAME_METRIC = "geoopt"
# On CUDA torch's QR, by which that peer retracts, takes the matrices of a batch one by one.
MOST_IN_A_LOOP = 1000


def versions():
    def of(name):
        try:
            return f"{name} {version(name)}"
        except PackageNotFoundError:
            return f"{name} is not installed"

    return ", ".join(map(of, ("torch", "geoopt", "pogo-torch", "pymanopt", "pyriemann")))


def geoopt_manifolds(manifold, looped=0):
    """By name. `looped` is the size of a batch on an accelerator, where one would take minutes."""
    if not geoopt:
        return {}
    if isinstance(manifold, manopt.Sphere):
        return {SAME_METRIC: geoopt.Sphere()}
    variants = {SAME_METRIC: geoopt.EuclideanStiefel()} if looped <= MOST_IN_A_LOOP else {}
    if manifold.n <= 512:  # The canonical variant solves an n × n system, and only loses beyond.
        variants["geoopt, canonical"] = geoopt.CanonicalStiefel()
    return variants


def geoopt_adam(starts, manifold, lr):
    parameters = [geoopt.ManifoldParameter(x.clone(), manifold=manifold) for x in starts]
    return parameters, geoopt.optim.RiemannianAdam(parameters, lr=lr)


def pogo_adam(starts, lr):
    """POGO wants a batch axis, and stays only near the manifold."""
    from pogo.base import VectorAdam

    parameters = [torch.nn.Parameter(x.reshape(-1, *x.shape[-2:]).clone()) for x in starts]
    return parameters, pogo.POGO(parameters, VectorAdam(), lr, rows=False)
