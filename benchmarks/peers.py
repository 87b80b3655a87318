"""The same Riemannian Adam, run by the peer libraries."""

import geoopt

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
