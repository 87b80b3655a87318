"""The layers of a hyperbolic network, and the midpoint."""

import copy
import io
import math
import random
import re
import runpy
import sys
from pathlib import Path

import geoopt
import mpmath
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import F64, close, same
from torch import nn

import manopt
from manopt import Curvature, Lorentz, PoincareBall
from manopt.manifolds.hyperbolic import _logits, _midpoint, _radial
from manopt.nn import (
    FromHyperbolic,
    HyperbolicEmbedding,
    HyperbolicLinear,
    HyperbolicLogits,
    ToHyperbolic,
)

both_models = pytest.mark.parametrize("model", [PoincareBall, Lorentz])
slow = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def directions(*shape, dtype=F64):
    return nn.functional.normalize(torch.randn(shape, dtype=dtype), dim=-1)


def biased(layer):
    nn.init.normal_(layer.bias, std=0.3)
    return layer


class Network(nn.Module):
    """Every layer once, and attention."""

    def __init__(self, model, learned=True, **like):
        super().__init__()
        c, other = (Curvature(value, **like) if learned else value for value in (0.7, 1.6))
        self.first, second = model(3, c), model(2, other)
        self.into, self.out_of = ToHyperbolic(self.first), FromHyperbolic(second)
        self.linear = biased(HyperbolicLinear(self.first, second, max_norm=1.5, **like))
        self.logits = biased(HyperbolicLogits(second, 2, **like))
        self.table = HyperbolicEmbedding(4, self.first, **like)

    def forward(self, features):
        x = self.into(features)
        keys = torch.cat([x, self.table(torch.arange(2, device=x.device))])
        weights = (torch.cat([features, features[:2]]) @ features.mT).softmax(0)
        y = self.linear(self.first.midpoint(keys[:, None], weights))
        return torch.cat([self.logits(y), self.out_of(y)], -1)


def value_and_gradients(network, features, call=None):
    features = features.clone().requires_grad_()
    y = (network if call is None else call)(features)
    return y, *torch.autograd.grad(y.sin().sum(), [features, *network.parameters()])


# Values


def on_hyperboloid(manifold, x):
    """A point on that of curvature −1, exactly."""
    root = mpmath.sqrt(manifold.c)
    space = mpmath.matrix(x[-manifold.n :].tolist()) * root
    if isinstance(manifold, PoincareBall):
        space *= 2 / (1 - mpmath.norm(space) ** 2)
    return mpmath.sqrt(1 + mpmath.norm(space) ** 2), space


def as_point(manifold, space):
    time = mpmath.sqrt(1 + mpmath.norm(space) ** 2)
    entries = space / (1 + time) if isinstance(manifold, PoincareBall) else [time, *space]
    return torch.tensor([float(a / mpmath.sqrt(manifold.c)) for a in entries], dtype=F64)


def exact_logits(manifold, x, layer):
    (time, space), root = on_hyperboloid(manifold, x), mpmath.sqrt(manifold.c)
    for row, bias in zip(layer.weight.tolist(), layer.bias.tolist(), strict=True):
        size = mpmath.norm(row)
        across = mpmath.fdot(row, space) / size * mpmath.cosh(root * bias)
        yield size * mpmath.asinh(across + time * mpmath.sinh(root * bias)) / root


def relative(got, wanted):
    wanted = torch.tensor([float(a) for a in wanted], dtype=F64)
    return ((got.detach() - wanted).norm() / wanted.norm()).item()


@both_models
@pytest.mark.parametrize("distance", [1e-25, 1e-4, 1, 8, 14])
@mpmath.workdps(60)
def test_values_against_mpmath(model, dtype, distance):
    """On the rounded input, a few roundings are all that float32 loses, at any distance."""
    manifold, other, eps = model(5, 0.7), model(3, 2.0), torch.finfo(dtype).eps
    root = mpmath.sqrt(0.7)
    far = math.exp(distance) if dtype == F64 and model is PoincareBall else 1
    features = directions(5, dtype=dtype) * (distance / 0.7**0.5)
    x = ToHyperbolic(manifold, None)(features)
    v = mpmath.matrix(features.tolist()) * root
    exact = as_point(manifold, v * mpmath.sinh(mpmath.norm(v)) / mpmath.norm(v))
    assert relative(x[-5:], exact[-5:]) < 4 * eps * (1 + distance * (dtype == F64))
    assert manifold.contains(x)

    space = on_hyperboloid(manifold, x)[1]
    back = space * mpmath.asinh(mpmath.norm(space)) / mpmath.norm(space) / root
    assert relative(FromHyperbolic(manifold)(x), back) < 4 * eps * far

    linear, logits = HyperbolicLinear(manifold, other), HyperbolicLogits(manifold, 4)
    for layer in (linear.to(dtype), logits.to(dtype)):
        layer.bias.data.normal_(0, min(distance, 0.3))
    linear.weight.data *= 0.5
    assert relative(logits(x), exact_logits(manifold, x, logits)) < 20 * eps * far
    image = [mpmath.sinh(mpmath.sqrt(2) * a) for a in exact_logits(manifold, x, linear)]
    exact = as_point(other, mpmath.matrix(image))
    assert relative(linear(x)[-3:], exact[-3:]) < 20 * eps * far * (1 + distance)


@both_models
def test_layers_are_what_the_geometry_says(model, device):
    like = {"dtype": F64, "device": device}
    manifold, features = model(3, 0.7), 2 * torch.randn(8, 3, **like)
    origin, x = manifold.origin(**like), ToHyperbolic(manifold, 3)(features)
    close(manifold.dist(origin, x), features.norm(dim=-1).clamp_max(3))
    close(FromHyperbolic(manifold)(x), features.renorm(2, 0, 3), 1e-6)

    layer = biased(HyperbolicLogits(manifold, 1, **like))
    normal = nn.functional.normalize(layer.weight[0], dim=0)
    into = ToHyperbolic(manifold, None)
    across = torch.randn(8, 3, **like)
    across -= (across @ normal)[:, None] * normal
    # Leave the hyperplane at a right angle, from any of its points.
    feet, height = into(across), torch.randn(8, 1, **like)
    lifted = manifold.mobius_add(feet, into(height * normal))
    moved = manifold.mobius_add(into(-layer.bias * normal), lifted)
    close(layer(moved), height * layer.weight.norm(), 1e-10)

    identity = HyperbolicLinear(manifold, manifold, bias=False, **like)
    nn.init.eye_(identity.weight)
    close(identity(x), x, 1e-10)


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.integers(1, 6), st.floats(-8, 8), st.sampled_from([(), (2, 3)]))
def test_the_models_agree_and_follow_rotation_and_scale(seed, n, log_c, batch):
    torch.manual_seed(seed)
    c, turn = math.exp(log_c), manopt.Orthogonal(n).random_point(dtype=F64)
    features, weights = torch.randn(4, *batch, n, dtype=F64), torch.rand(4, dtype=F64)
    weight, bias = torch.randn(3, n, dtype=F64) / n, torch.randn(3, dtype=F64) / 3

    def network(first, second, c, turn):
        unit, one, two = c**-0.5, first(n, c), second(3, 2 * c)
        linear = HyperbolicLinear(one, two, dtype=F64)
        linear.load_state_dict({"weight": weight @ turn, "bias": bias * unit})
        x = one.midpoint(ToHyperbolic(one, 2 * unit)(features @ turn * unit), weights)
        return FromHyperbolic(two)(linear(x)) / unit

    wanted = network(PoincareBall, PoincareBall, 1.0, torch.eye(n, dtype=F64))
    for models in [(PoincareBall, Lorentz), (Lorentz, PoincareBall)]:
        close(network(*models, c, turn), wanted, 1e-10)


def test_agrees_with_geoopt():
    ball, theirs = PoincareBall(4, 0.7), geoopt.PoincareBall(torch.tensor(0.7, dtype=F64))
    features, weights = torch.randn(6, 4, dtype=F64), torch.rand(6, dtype=F64)
    x = ToHyperbolic(ball, None)(features)
    close(x, theirs.expmap0(features / 2), 1e-9)
    close(FromHyperbolic(ball)(x), 2 * theirs.logmap0(x), 1e-9)
    close(ball.midpoint(x, weights), theirs.weighted_midpoint(x, weights), 1e-9)
    layer = biased(HyperbolicLogits(ball, 3, dtype=F64))
    size = layer.weight.norm(dim=1)
    feet = theirs.expmap0(-(layer.bias / size)[:, None] * layer.weight / 2)
    close(layer(x), size * theirs.dist2plane(x[:, None], feet, layer.weight, signed=True), 1e-9)


@slow
@pytest.mark.parametrize("learned", [False, True])
def test_agrees_with_hypll(learned, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.hyperbolic_layers import pairs

    for pair in pairs(64, 7, torch.device("cpu"), learned).values():
        x = pair.x.clone().requires_grad_(pair.x.is_floating_point())
        ours, theirs = pair.ours(x) * pair.their_output, pair.theirs(x * pair.their_input)
        theirs = getattr(theirs, "tensor", theirs)
        close(ours, theirs, 1e-5)
        if x.requires_grad:
            close(*(torch.autograd.grad(y.sin().sum(), x)[0] for y in (ours, theirs)), 1e-4)


# Derivatives


def as_function(layer):
    names = [name for name, _ in layer.named_parameters()]

    def function(x, *values):
        named = dict(zip(names, values, strict=True))
        return torch.func.functional_call(layer, named, x, tie_weights=False)

    return function, [p.detach().clone().requires_grad_() for p in layer.parameters()]


@both_models
@pytest.mark.parametrize("learned", [True, pytest.param(False, marks=slow)])
def test_gradients_by_hand_are_those_of_the_formulas(model, learned, device, monkeypatch):
    network, calls = Network(model, learned, dtype=F64, device=device), []
    features = torch.randn(4, 3, dtype=F64, device=device) * 1.5
    features[0] = 0
    for rule in (_radial.Radial, _logits.Logits):
        spy = lambda *given, own=rule.backward: calls.append(1) or own(*given)  # noqa: E731
        monkeypatch.setattr(rule, "backward", spy)
    got = value_and_gradients(network, features)
    assert len(calls) == 4
    function, values = as_function(network)
    y, pull = torch.func.vjp(function, features, *values)
    close(got, (y, *pull(y.cos())), 1e-11)
    assert len(calls) == 4
    assert all(isinstance(a, nn.Parameter) for a in network.parameters())
    jacobian = torch.autograd.functional.jacobian
    close(jacobian(network, features, vectorize=True), torch.func.jacrev(network)(features), 1e-11)


@slow
def test_a_subclass_of_curvature_gives_the_c_that_counts():
    class Bounded(Curvature):
        def forward(self):
            return super().forward().clamp_max(0.5)

    features = torch.randn(3, 2)
    got, wanted = (ToHyperbolic(Lorentz(2, c))(features) for c in (Bounded(2), 0.5))
    close(got, wanted, 1e-6)


@both_models
@pytest.mark.parametrize("by_hand", [True, False])
def test_the_logits_of_distant_hyperplanes(model, dtype, by_hand):
    c = Curvature(4.0, dtype=dtype)
    manifold = model(3, c if by_hand else c())
    layer, x = HyperbolicLogits(manifold, 3, dtype=dtype), manifold.random_point(dtype=dtype)
    layer.bias.data = torch.tensor([25.0, -60, 500], dtype=dtype)
    y = layer(x)
    assert relative(y, exact_logits(model(3, 4.0), x, layer)) < 10 * torch.finfo(dtype).eps
    by_bias, by_weight = torch.autograd.grad(y.sum(), [layer.bias, layer.weight])
    close(by_bias, layer.weight.norm(dim=1), 1e-5)
    close((by_weight * layer.weight).sum(1), y, 1e-3)  # A logit is homogeneous in its row.


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_keeps_no_value_of_its_example():
    network, (first, second) = Network(PoincareBall, learned=False), torch.randn(2, 4, 3)
    close(torch.jit.trace(network, first)(second), network(second), 1e-6)
    close(torch.export.export(network, (first,)).module()(second), network(second), 1e-6)


@slow
@both_models
@pytest.mark.parametrize("scale", [0, 1e-9, 0.7, 3])
def test_derivatives_of_each_layer(model, scale):
    manifold, other = model(2, Curvature(0.7, dtype=F64)), model(2, Curvature(1.3, dtype=F64))
    features = scale * directions(1, 2, 2)
    x = ToHyperbolic(manifold, None)(features).detach()
    for layer, given_ in [
        (ToHyperbolic(manifold), features),
        (ToHyperbolic(manifold, None), features),
        (FromHyperbolic(manifold), x),
        (biased(HyperbolicLogits(manifold, 2, dtype=F64)), x),
        (HyperbolicLinear(manifold, other, bias=False, max_norm=1, dtype=F64), x),
        (nn.Sequential(ToHyperbolic(manifold), FromHyperbolic(manifold)), features),
    ]:
        function, values = as_function(layer)
        inputs = (given_.clone().requires_grad_(), *values)
        how = {"fast_mode": True, "rtol": 1e-6, "atol": 1e-7}
        assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **how)
        assert torch.autograd.gradgradcheck(function, inputs, **how)
        y = function(*inputs).sin().sum()
        close(torch.autograd.grad(y, inputs, create_graph=True), torch.autograd.grad(y, inputs))


@slow
@both_models
@pytest.mark.parametrize("distance", [0, 1e-20, 1e-3, 3, 12])
def test_gradients_in_single_precision(model, distance):
    manifold = model(5, Curvature(1.0))
    features = distance * directions(6, 5, dtype=torch.float32)
    x = ToHyperbolic(manifold, None)(features).detach()
    for layer, given_ in [
        (ToHyperbolic(manifold, None), features),
        (FromHyperbolic(manifold), x),
        (biased(HyperbolicLogits(manifold, 4)), x),
        (biased(HyperbolicLinear(manifold, manifold)), x),
    ]:
        seed, results = torch.randn_like(layer(given_)), []
        for own, a in [(layer, given_.clone()), (copy.deepcopy(layer).double(), given_.double())]:
            inputs = [a.requires_grad_(), *own.parameters()]
            results.append(torch.autograd.grad(own(a), inputs, seed.to(a.dtype)))
        # Near the rim a long radial move of the input hardly moves the output, and that cancels.
        rim = model is PoincareBall and isinstance(layer, HyperbolicLinear)
        for got, wanted in zip(*results, strict=True):
            floor = 1e-6 + rim * 3e-7 * math.exp(distance)
            assert (got - wanted).norm() < 5e-5 * wanted.norm() + floor


@both_models
def test_zero_weights_have_the_gradient_of_steepest_ascent(model):
    manifold = model(3)
    features = torch.tensor([[0.0, 0.6, 0.8], [0, 0, 0]], requires_grad=True)
    for layer in (HyperbolicLogits(manifold, 3), HyperbolicLinear(manifold, manifold)):
        nn.init.zeros_(layer.weight)
        y = layer(ToHyperbolic(manifold)(features))
        y = FromHyperbolic(manifold)(y) if isinstance(layer, HyperbolicLinear) else y
        assert not y.any()
        y.sum().backward()
        close(layer.weight.grad, math.sinh(1) * features[:1].expand(3, 3), 1e-6)
        close(layer.bias.grad, torch.zeros(3), 1e-12)
        assert not features.grad.any()


def gradients_in_each_mode(layer, x, seed):
    """The output and its gradients: by hand, for a second derivative, and under `torch.func`."""
    function, values = as_function(layer)
    inputs = [x.clone().requires_grad_(), *values]
    for graph in (False, True):
        y = function(*inputs)
        yield y, *torch.autograd.grad(y, inputs, seed, create_graph=graph)
    y, pull = torch.func.vjp(function, *inputs)
    yield y, *pull(seed)


def powers_of_two(seed, count, dtype):
    """From 1e6 to near the end of what `dtype`, or for float64 its squares, can hold."""
    rng, most = random.Random(seed), 115 if dtype == torch.float32 else 500
    powers = [most, 83, *(rng.randint(20, most) for _ in range(count - 2))]
    return torch.tensor([2.0**power for power in powers], dtype=dtype)[:, None]


@both_models
@pytest.mark.parametrize("seed", range(2))
def test_features_that_are_cut_have_gradients_inverse_to_their_length(model, dtype, seed):
    layer = ToHyperbolic(model(3, Curvature(0.7, dtype=dtype)))
    x, scales = 3 * directions(6, 3, dtype=dtype), powers_of_two(seed, 6, dtype)
    x[-1], scales[-1] = x[-1] / 2, 1  # This one is not cut.
    cotangent = torch.randn_like(layer(x))
    wanted = next(gradients_in_each_mode(layer, x, cotangent))
    for y, by_x, by_c in gradients_in_each_mode(layer, x * scales, cotangent):
        close((y, by_x * scales, by_c), wanted, 50 * torch.finfo(dtype).eps)


@both_models
@pytest.mark.parametrize("sign", [1, -1])
def test_a_logit_is_proportional_to_a_row_of_any_length(model, dtype, sign):
    manifold = model(3, 0.7)
    layer, x = (
        biased(HyperbolicLogits(manifold, 5, dtype=dtype)),
        manifold.random_point(dtype=dtype),
    )
    scales, cotangent = powers_of_two(sign, 5, dtype) ** sign, torch.randn(5, dtype=dtype)
    wanted = next(gradients_in_each_mode(layer, x, cotangent))
    layer.weight.data *= scales
    each, tol = scales[:, 0], 50 * torch.finfo(dtype).eps
    for y, _, by_weight, by_bias in gradients_in_each_mode(layer, x, cotangent):
        close((y / each, by_weight, by_bias / each), (wanted[0], *wanted[2:]), tol)
    layer.weight.data *= each[1] / scales
    for _, by_x, *_ in gradients_in_each_mode(layer, x, cotangent):
        close(by_x / each[1], wanted[1], tol)


def test_a_subnormal_row_has_its_gradient():
    layer, x = biased(HyperbolicLogits(Lorentz(3), 2)), Lorentz(3).random_point(4)
    layer.weight.data *= 1e-42
    got = value_and_gradients(layer, x)[2]
    close(got.double(), value_and_gradients(layer.double(), x.double())[2], 1e-5)


@both_models
def test_a_linear_layer_cuts_logits_of_any_size(model, dtype):
    manifold = model(3, 0.7)
    layer = biased(HyperbolicLinear(manifold, manifold, max_norm=1, dtype=dtype))
    layer.weight.data *= 100
    x = manifold.random_point(4, dtype=dtype)
    cotangent, weight = torch.randn_like(x), layer.weight.data
    wanted = next(gradients_in_each_mode(layer, x, cotangent))
    for scale in powers_of_two(0, 3, dtype) / 128:
        layer.weight.data = weight * scale
        for y, by_x, by_weight, by_bias in gradients_in_each_mode(layer, x, cotangent):
            close((y, by_x, by_weight * scale, by_bias), wanted, 200 * torch.finfo(dtype).eps)


# The midpoint


@both_models
@pytest.mark.parametrize("distance", [0, 5, 13])
@mpmath.workdps(60)
def test_the_midpoint_of_a_distant_cluster(model, dtype, distance):
    manifold, distance = model(3, 0.7), distance * (1.8 if dtype == F64 else 1)
    into = ToHyperbolic(manifold, None)
    centre = into(directions(3, dtype=dtype) * distance / 0.7**0.5)
    points = manifold.mobius_add(centre, into(torch.randn(5, 3, dtype=dtype) / 5))
    weights = torch.rand(5, dtype=dtype)
    lifted = [on_hyperboloid(manifold, x) for x in points]
    time, space = (
        sum(w * parts[i] for w, parts in zip(weights.tolist(), lifted, strict=True)) for i in (0, 1)
    )
    exact = as_point(manifold, space / mpmath.sqrt(time**2 - mpmath.norm(space) ** 2))
    error = manifold.dist(manifold.midpoint(points, weights).double(), exact)
    assert error < 2 * torch.finfo(dtype).eps * math.exp(distance)


@both_models
def test_the_midpoint_minimises_its_cost_and_reads_weights_as_the_mean_does(model, device):
    manifold = model(2, 0.7)
    points = manifold.random_point(4, 3, 1, dtype=F64, device=device)
    weights = torch.rand(4, 1, 5, dtype=F64, device=device)
    x = manifold.midpoint(points, weights).requires_grad_()
    assert x.shape == (3, 5, *manifold.shape)
    cost = (weights * (0.7**0.5 * manifold.dist(x, points)).cosh()).sum()
    assert manifold.riemannian_gradient(x, *torch.autograd.grad(cost, x)).abs().max() < 1e-12
    close(manifold.midpoint(points.float(), 1e300 * weights).double(), x, 1e-6)
    close(manifold.midpoint(points, [False, True, False, False]), points[1])
    close(manifold.midpoint(points[:2]), manifold.geodesic(points[0], points[1], 0.5))


@slow
@both_models
@pytest.mark.parametrize("tied", [False, True])
def test_derivatives_of_the_midpoint(model, tied):
    def function(c, points, roots):
        return model(2, c).midpoint(points[:, None], roots * roots)

    c, roots = torch.tensor(0.7, dtype=F64), torch.tensor([[1, 0], [0, 2], [3, 0]], dtype=F64)
    points = (
        model(2, 0.7).origin(3, dtype=F64) if tied else model(2, 0.7).random_point(3, dtype=F64)
    )
    inputs = [a.requires_grad_() for a in (c, points, roots)]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    single = [a.detach().float().requires_grad_() for a in inputs]
    got, wanted = (torch.autograd.grad(function(*a).sum(), a) for a in (single, inputs))
    close([a.double() for a in got], list(wanted), 1e-5)


@both_models
@pytest.mark.parametrize("distance", [0.5, pytest.param(12, marks=slow)])
@pytest.mark.parametrize(
    ("batch", "weighting"),
    [
        ((4, 3, 1), (4, 1, 2)),
        *(
            pytest.param(*shapes, marks=slow)
            for shapes in [
                ((4, 3), (4,)),
                ((1,), (1,)),
                ((4, 1), (4, 3)),
                ((40, 1, 9), (40, 90, 9)),
            ]
        ),
    ],
)
def test_the_midpoint_by_hand_in_single_precision(model, distance, batch, weighting, monkeypatch):
    manifold, calls, own = model(3, Curvature(0.7)), [], _midpoint.Centroid.backward
    monkeypatch.setattr(_midpoint.Centroid, "backward", lambda *a: calls.append(1) or own(*a))
    into = ToHyperbolic(manifold, None)
    centre = into(distance * directions(3, dtype=torch.float32))
    points = manifold.mobius_add(centre, into(torch.randn(*batch, 3) / 2)).detach()
    weights = torch.rand(weighting)
    seed, results = torch.randn_like(manifold.midpoint(points, weights)), []
    for dtype in (torch.float32, F64):
        inputs = [a.to(dtype, copy=True).requires_grad_() for a in (points, weights)]
        y = manifold.midpoint(*inputs)
        results.append([y, *torch.autograd.grad(y, [*inputs, manifold.c.log_c], seed.to(dtype))])
    assert len(calls) == 1
    for got, wanted in zip(*results, strict=True):
        assert (got - wanted).norm() < 2e-5 * (wanted.norm() + 0.2 * y.norm())


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1, 1], "not negative"),
        ([0, 0, 0], "positive sum"),
        ([1, math.inf, 1], "finite"),
        ([1, 1], r"shape \(3,\)"),
        (torch.ones(3, 2), "pass points"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        PoincareBall(2).midpoint(torch.zeros(3, 2), weights)


# Precision and range


@both_models
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_half_precision(model, half, device):
    network, features = Network(model, device=device), torch.randn(4, 3, device=device).to(half)
    manifold, x = network.first, network.into(features.float())
    stack = nn.Sequential(network.into, network.linear, network.logits)
    with torch.autocast(device.type, half):
        got = value_and_gradients(stack, features)
        middle = manifold.midpoint(x)
        v = manifold.to_tangent(manifold.origin(device=device), x).to(half)
        end = manifold.exp(manifold.origin(device=device), v)
        close(network(features).double(), network(features.float()).double(), 0.05)
    wanted = value_and_gradients(stack, features.float())
    same(middle, manifold.midpoint(x))
    same(got[0], wanted[0])
    same(got[2:], wanted[2:])
    same(end, manifold.exp(manifold.origin(device=device), v.float()))

    rounded = stack.to(half)(features)
    assert rounded.dtype == half
    close(rounded.float(), wanted[0], 0.05)
    assert manifold.contains(stack[0](features)).all()


@pytest.mark.parametrize(
    "manifold", [PoincareBall(3), Lorentz(3), manopt.Sphere(3), manopt.SPD(2)], ids=repr
)
def test_under_autocast_half_precision_joins_single(manifold, device):
    x = manifold.random_point(2, device=device)
    y = manifold.random_point(device=device).bfloat16()
    v = manifold.random_tangent(x).bfloat16()
    calls = [("dist", y, x), ("log", x, y), ("exp", x, v), ("inner", x, v, v.float())]
    calls += [("parallel_transport", x, y, v), ("geodesic", x, y, 0.3), ("norm", x, v)]
    for name, *given_ in calls:
        call = getattr(manifold, name)
        with torch.autocast(device.type, torch.bfloat16):
            got = call(*given_)
        same(got, call(*(a.float() if torch.is_tensor(a) else a for a in given_)))
    with pytest.raises(TypeError, match="must have the point's dtype"):
        manifold.dist(x, y)


def out_of_range(model):
    """Calls that fail, with their input and their message."""
    manifold, features = model(2), torch.tensor([[0.0, 1], [18, 24]])
    linear = HyperbolicLinear(manifold, manifold)
    linear.weight.data = 30 * torch.eye(2)
    near = ToHyperbolic(manifold)(torch.tensor([[0.0, 0], [0, 1]]))
    far = 1e7 * near
    v = features / 2 if model is PoincareBall else nn.functional.pad(features, (1, 0))
    return [
        (ToHyperbolic(manifold, None), features, "length 30, .* smaller max_norm"),
        (ToHyperbolic(manifold, 20), features, "length 30, .* smaller max_norm"),
        (linear, near, "a point 30 from the origin.* max_norm"),
        (FromHyperbolic(manifold), far, "x holds a point .*ToHyperbolic"),
        (HyperbolicLogits(manifold, 2, bias=False), far, "x holds a point .*ToHyperbolic"),
        (lambda x: manifold.midpoint(x[None]), far, "midpoint met a point"),
        (lambda v: manifold.exp(manifold.origin(), v), v, "v of length 30, .*ToHyperbolic"),
    ]


@both_models
def test_what_is_out_of_range_is_refused(model, request):
    cases = out_of_range(model)
    for call, given_, message in cases:
        with pytest.raises(ValueError, match=message):
            call(given_)
        assert call(given_ + math.inf).isnan().any()  # A `GradScaler` skips that step.
    request.getfixturevalue("blind")
    for call, given_, _ in cases:
        assert call(given_).isnan().any(-1).tolist() == [False, True]


def test_rounding_takes_no_point_out_of_range_in_silence():
    ball, features = PoincareBall(8), directions(200, 8, dtype=torch.float32)
    for given_ in (14.99 * features, 8 * features.bfloat16()):
        with pytest.raises(ValueError, match="out of range"):
            ToHyperbolic(ball, None)(given_)
    with pytest.raises(ValueError, match=r"rounded to torch\.float16"):
        ToHyperbolic(Lorentz(8), None)(12 * features.half())
    with pytest.raises(ValueError, match="length inf"):
        ToHyperbolic(ball)(1e200 * features.double())
    close(ToHyperbolic(ball)(1e30 * features), ToHyperbolic(ball)(2 * features), 1e-6)
    linear = HyperbolicLinear(ball, ball, max_norm=5)
    linear.weight.data *= 1e4
    assert ball.dist(ball.origin(), linear(features / 2)).max() < 5.001


@slow
def test_compiled_code_raises_too(compiler):
    for call, given_, message in out_of_range(PoincareBall)[1:]:
        compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
        with pytest.raises(ValueError, match=message):
            compiled(given_.clone().requires_grad_())


@slow
@pytest.mark.parametrize(("model", "learned"), [(PoincareBall, False), (Lorentz, True)])
def test_compiled_as_one_graph(model, learned, compiler):
    network, features = Network(model, learned), torch.randn(4, 3)
    features[0] = 0
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    wanted = value_and_gradients(network, features)
    close(value_and_gradients(network, features, compiled), wanted, 1e-5)


@slow
def test_inductor_keeps_the_check_of_range(compiler):
    layer = ToHyperbolic(PoincareBall(2), None)
    compiled = torch.compile(layer, fullgraph=True)
    with torch.autocast("cpu"):
        close(compiled(torch.ones(2).bfloat16()), layer(torch.ones(2)), 1e-6)
        with pytest.raises(ValueError, match="length 50"):
            compiled(torch.tensor([30.0, 40]).bfloat16())


# As modules


@both_models
def test_copies_and_the_meta_device(model):
    network, features = Network(model), torch.randn(4, 3)
    torch.save(network, file := io.BytesIO())
    empty = Network(model, device="meta")
    assert empty(features.to("meta")).shape == (4, 4)
    empty.to_empty(device="cpu").load_state_dict(network.state_dict())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (copy.deepcopy(network), loaded, empty):
        same(twin(features), network(features))
        assert twin.into.manifold.c is twin.table.curvature is not network.table.curvature
        close(twin.double()(features.double()).float(), network(features), 1e-5)
    for layer in (empty.linear, empty.logits, empty.table):
        layer.weight.data.fill_(math.nan)
        layer.reset_parameters()
    assert empty(features.double()).isfinite().all()


def test_a_curvature_starts_again_from_its_first_value():
    with torch.device("meta"):
        table = HyperbolicEmbedding(3, Lorentz(2, Curvature(0.3)))
        model = nn.Sequential(table, FromHyperbolic(table.manifold))
    model.to_empty(device="cpu")
    table.reset_parameters()  # Before that of its child.
    assert Lorentz(2, 0.3).contains(table.weight).all()
    table.curvature.log_c.data.fill_(2)
    old = Curvature.__new__(Curvature)
    old.__setstate__(
        {k: v for k, v in vars(copy.deepcopy(table.curvature)).items() if k != "_start"}
    )
    for curvature, start in [(table.double().curvature, math.log(0.3)), (old, 2)]:
        assert curvature.log_c == 2
        curvature.log_c.data.fill_(math.nan)
        curvature.reset_parameters()
        assert curvature.log_c.item() == pytest.approx(start)


def test_a_functional_call_leaves_a_shared_curvature_in_its_place():
    network, features = Network(PoincareBall), torch.randn(2, 3)
    before, other = list(network.parameters()), copy.deepcopy(network)
    other.first.c.log_c.data += 0.3
    given_ = {name: a.detach() for name, a in other.named_parameters()}
    close(torch.func.functional_call(network, given_, features), other(features), 1e-6)
    assert all(a is b for a, b in zip(network.parameters(), before, strict=True))


def test_a_layer_takes_no_curvature_that_it_would_not_use():
    network = Network(Lorentz)
    network.table.curvature = network.into.curvature
    for layer in (network.into, network.out_of, network.logits, network.table):
        with pytest.raises(AttributeError, match="cannot be replaced"):
            layer.curvature = Curvature()


def test_the_names_in_a_state_dict():
    assert sorted(Network(Lorentz).state_dict()) == [
        *("into.curvature.log_c", "linear.bias", "linear.in_curvature.log_c"),
        *("linear.out_curvature.log_c", "linear.weight", "logits.bias", "logits.curvature.log_c"),
        *("logits.weight", "out_of.curvature.log_c", "table.curvature.log_c", "table.weight"),
    ]


@both_models
@pytest.mark.parametrize("sparse", [False, True])
def test_an_embedding_starts_near_the_origin_and_stays_on_its_manifold(model, sparse):
    manifold = model(16, Curvature(4.0))
    table = HyperbolicEmbedding(50, manifold, sparse)
    distances = 2 * manifold.dist(manifold.origin(), table.weight)
    assert 0.003 < distances.min() < distances.max() < 0.02
    (-manifold.dist(*table(torch.tensor([0, 1])))).backward()
    assert table.weight.grad.is_sparse == sparse
    manopt.optim.RiemannianAdam(table, 0.5).step()
    assert manifold.dist(*table.weight[:2]) > 0.5
    assert manifold.contains(table.weight).all()


@both_models
def test_an_empty_batch(model):
    network = Network(model)
    stack = nn.Sequential(network.into, network.linear, network.logits)
    y, *gradients = value_and_gradients(stack, torch.ones(2, 0, 3))
    assert y.shape == (2, 0, 2)
    assert not any(a.any() for a in gradients)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: ToHyperbolic(manopt.Sphere(3)), TypeError, "manifold must be a PoincareBall"),
        (lambda m: HyperbolicLinear(m, 4), TypeError, "out_manifold must be"),
        (lambda m: HyperbolicLogits(m, 0), ValueError, "classes must be at least 1"),
        (lambda m: HyperbolicEmbedding(m, 4), TypeError, "count must be an integer"),
        (lambda m: ToHyperbolic(m, 0), ValueError, "max_norm must be positive"),
        (
            lambda m: ToHyperbolic(m)(torch.ones(4)),
            ValueError,
            r"features must have shape \(..., 3",
        ),
        (lambda m: FromHyperbolic(m)(torch.ones(3)), ValueError, r"x must have shape \(..., 4"),
        (lambda m: FromHyperbolic(m)(torch.arange(4)), TypeError, "floating-point"),
        (lambda m: m.midpoint(m.origin()), ValueError, "along its first axis"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(Lorentz(3))


@slow
def test_the_example(monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["hyperbolic_classifier"])
    runpy.run_path(str(ROOT / "examples" / "hyperbolic_classifier.py"), run_name="__main__")
    accuracies = re.findall(r"test accuracy: (\S+)", capsys.readouterr().out)
    assert [float(value) > 0.9 for value in accuracies] == [True, True]
    assert (tmp_path / "plots" / "hyperbolic_classifier.png").exists()


@both_models
def test_a_pretrained_table_keeps_its_points_and_its_constraint(model):
    M = model(3)
    points = M.random_point(5, dtype=F64)
    assert not HyperbolicEmbedding.from_pretrained(points, manifold=M).weight.requires_grad
    table = HyperbolicEmbedding.from_pretrained(points, freeze=False, manifold=M)
    assert torch.equal(table(torch.arange(5)), points)
    M.dist(table(torch.tensor(0)), points[1]).backward()
    manopt.optim.RiemannianSGD(table, lr=0.01).step()
    assert M.dist(table.weight[0], points[0]).item() == pytest.approx(0.01, rel=0.02)
    points[2] = 9
    with pytest.raises(ValueError, match="row 2 is not"):
        HyperbolicEmbedding.from_pretrained(points, manifold=M)
    with pytest.raises(ValueError, match="count"):
        HyperbolicEmbedding.from_pretrained(points[0], manifold=M)
