"""A forward and a backward pass of each hyperbolic layer, beside hypll's with the same weights."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from hypll.manifolds import poincare_ball
from hypll.nn import HEmbedding, HLinear
from hypll.tensors import ManifoldTensor, TangentTensor

import manopt

from . import timing

# The batch, the dimension and the passes in a round.
SIZES = [(32, 16, 200), (2048, 256, 3)]
C, CLASSES, ROWS, KEYS = 0.7, 100, 10_000, 32


class Pair(NamedTuple):
    """One function in both libraries. hypll's vectors at the origin are half of our features."""

    x: torch.Tensor
    ours: Callable
    theirs: Callable
    weights: tuple = ()
    their_input: float = 1
    their_output: float = 1


def pairs(batch, n, device, learned):
    ball = manopt.PoincareBall(n, manopt.Curvature(C, device=device) if learned else C)
    curvature = poincare_ball.Curvature(math.log(math.expm1(C)), requires_grad=learned)  # Softplus.
    peer = poincare_ball.PoincareBall(curvature).to(device)
    into, out_of = manopt.nn.ToHyperbolic(ball), manopt.nn.FromHyperbolic(ball)
    features = torch.randn(batch, n, device=device) / n**0.5
    points = into(features).detach()

    def point(x):
        return ManifoldTensor(x, peer)

    def twin(ours):
        theirs = HLinear(n, len(ours.weight), peer).to(device)
        with torch.no_grad():
            ours.bias.normal_(0, 0.02)
            theirs.z.tensor.copy_(ours.weight.T / 2)
            theirs.bias.copy_(-ours.bias / 2)
        return theirs, (ours.weight, ours.bias, theirs.z.tensor, theirs.bias)

    linear = manopt.nn.HyperbolicLinear(ball, ball, device=device)
    logits = manopt.nn.HyperbolicLogits(ball, CLASSES, device=device)
    (their_linear, of_linear), (planes, of_logits) = twin(linear), twin(logits)
    table = manopt.nn.HyperbolicEmbedding(ROWS, ball, device=device)
    their_table = HEmbedding(ROWS, n, peer).to(device)
    their_table.weight.tensor.data.copy_(table.weight)
    scores = torch.rand(KEYS, batch // KEYS, KEYS, device=device, requires_grad=True)
    return {
        "ToHyperbolic": Pair(
            features, into, lambda v: peer.expmap(TangentTensor(v, None, peer)), their_input=0.5
        ),
        "FromHyperbolic": Pair(
            points, out_of, lambda x: peer.logmap(None, point(x)), their_output=0.5
        ),
        "HyperbolicLinear": Pair(points, linear, lambda x: their_linear(point(x)), of_linear),
        "HyperbolicLogits": Pair(
            *(points, logits),
            *(lambda x: peer.hyperplane_dists(point(x), planes.z, planes.bias), of_logits),
        ),
        "HyperbolicEmbedding": Pair(
            torch.randint(ROWS, (batch,), device=device),
            *(table, their_table, (table.weight, their_table.weight.tensor)),
        ),
        "midpoint, in attention": Pair(
            points.view(KEYS, -1, 1, n),
            lambda x: ball.midpoint(x, scores),
            lambda x: peer.midpoint(point(x), 0, scores[..., None]),
            (scores,),
        ),
    }


def contenders(pair, passes):
    """Both sides as functions of nothing, once they are seen to agree."""

    def side(function, x):
        def output():
            y = function(x)
            return y if type(y) is torch.Tensor else y.tensor

        def run():
            for _ in range(passes):
                for leaf in (x, *pair.weights):
                    leaf.grad = None
                output().backward(seed)

        x = x.clone().requires_grad_(x.is_floating_point())
        seed = torch.randn_like(y := output().detach())
        return y, run

    y, ours = side(pair.ours, pair.x)
    wanted, theirs = side(pair.theirs, pair.x * pair.their_input)
    error = (y * pair.their_output - wanted).abs().max()
    timing.require(error < 1e-4, f"hypll differs by {error:.1e}")
    return theirs, ours


def run(device, rounds):
    for batch, n, passes in SIZES:
        for mode in ("fixed c", "learned c"):
            torch.manual_seed(0)
            for name, pair in pairs(batch, n, device, mode == "learned c").items():
                both = dict(zip(("hypll", mode), contenders(pair, passes), strict=True))
                timings = timing.race(both, rounds, device)
                yield from timing.rows(f"H1 {name}, {batch:,} × {n}", timings, passes, [mode])
