"""Muon's direction is the steepest in the spectral norm, on every manifold."""

import math
import pickle
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import F64, MANIFOLDS, close, leaves, noise, parts, same

import manopt
from manopt import Euclidean, Grassmann, Muon, Oblique, Product, Sphere, Stiefel

slow = pytest.mark.slow
CLOSED = [
    Euclidean(3, 5),
    Euclidean(3, 3, field="complex"),
    Stiefel(5, 3),
    Stiefel(9, 3),
    Stiefel(5, 2, field="complex"),
    Stiefel(3, 2, field="complex"),
    manopt.SpecialOrthogonal(5),
    manopt.Unitary(3),
    Grassmann(5, 3),
    manopt.Symmetric(3),
    manopt.SkewSymmetric(5),
]
ITERATED = [
    Oblique(4, 4),
    Oblique(3, 6, field="complex"),
    manopt.Elliptope(6, 3),
    manopt.Spectrahedron(5, 2),
    manopt.PSDFixedRank(5, 3),
    manopt.SpecialEuclidean(3),
    manopt.SpecialUnitary(3),
    manopt.Flag(6, (1, 2)),
]


def direction(manifold, x, egrad, **options):
    """The rule's first direction, by the public protocol."""
    stepper = Muon(manifold, **{"ns_steps": None, **options})
    g = manifold.riemannian_gradient(x, egrad)
    context = manopt.steppers.Context(torch.ones(()), None, manifold, x)
    return stepper.direction(g, {"momentum_buffer": torch.zeros_like(g)}, context)[0]


def value(g, v):
    return (g.conj() * v).real.sum((-2, -1))


def dual_bound(manifold, x, g, iterations=300):
    """No tangent vector of norm 1 attains more than the nuclear norm of g plus a normal vector."""
    y, v = g, torch.zeros_like(g)
    t = 5 / torch.linalg.matrix_norm(g, 2, keepdim=True)
    for _ in range(iterations):
        left, sizes, right = torch.linalg.svd(v + t * y, full_matrices=False)
        w = (left * sizes.clamp_max(1).unsqueeze(-2)) @ right
        v = manifold.to_tangent(x, w)
        y = y - (w - v) / t
    return torch.linalg.matrix_norm(y, "nuc")


def require_steepest(manifold, x, egrad, gap):
    g, d = manifold.to_tangent(x, egrad), direction(manifold, x, egrad)
    close(manifold.to_tangent(x, d), d, 1e-9)
    assert (torch.linalg.matrix_norm(d, 2) <= 1 + 1e-9).all()
    assert (value(g, d) >= (1 - gap) * dual_bound(manifold, x, g)).all()


@slow
@pytest.mark.parametrize("manifold", CLOSED, ids=repr)
def test_closed_forms_meet_the_dual_bound(manifold):
    x = manifold.random_point(4, dtype=F64)
    require_steepest(manifold, x, noise(x), 1e-4)
    require_steepest(
        manifold, x, noise(x)[..., :1] @ noise(x)[..., :1, :], 1e-3
    )  # The bound is slow.


@slow
@pytest.mark.parametrize("manifold", ITERATED, ids=repr)
def test_the_iteration_comes_near_the_dual_bound(manifold):
    x = manifold.random_point(8, dtype=F64)
    gap = 0.04 if isinstance(manifold, manopt.SpecialUnitary) else 0.02
    require_steepest(manifold, x, noise(x), gap)
    require_steepest(manifold, x, noise(x)[..., :1] @ noise(x)[..., :1, :], gap)


@slow
@pytest.mark.parametrize(
    "manifold",
    [m for m in MANIFOLDS if not isinstance(m, (Product, Euclidean)) and m._ambient_metric],
    ids=repr,
)
def test_every_direction_is_tangent_and_of_norm_one_at_most(manifold):
    x = manifold.random_point(dtype=F64)
    d = direction(manifold, x, noise(x))
    close(manifold.to_tangent(x, d), d, 1e-8)
    assert torch.linalg.matrix_norm(torch.atleast_2d(d).flatten(1), 2) <= 1 + 1e-8


def test_tall_frames_gain_on_the_projected_sign():
    manifold = Stiefel(7, 3)
    x = manifold.random_point(dtype=F64)
    g = manifold.to_tangent(x, noise(x))
    require_steepest(manifold, x, g, 1e-5)
    left, _, right = torch.linalg.svd(g, full_matrices=False)
    naive = manifold.to_tangent(x, left @ right)
    naive = naive / torch.linalg.matrix_norm(naive, 2)
    assert value(g, direction(manifold, x, g)) > 1.01 * value(g, naive)


def test_a_null_space_stays_null(dtype):
    a, b = torch.randn(2, 7, 1, dtype=dtype)
    g = a @ b.T - b @ a.T
    d = direction(manopt.SkewSymmetric(7), torch.zeros_like(g), g)
    close(d, g / torch.linalg.matrix_norm(g, 2), 1e4 * torch.finfo(dtype).eps + 1e-7)


@settings(max_examples=8)
@given(st.integers(1, 4), st.integers(0, 6), st.integers(-250, 250), st.booleans())
def test_the_direction_follows_rotations_scales_and_batches(p, extra, exponent, complex):
    torch.manual_seed(p + extra)
    n, field = p + extra + 1, "complex" if complex else "real"
    manifold = Stiefel(n, p, field=field)
    x = manifold.random_point(2, dtype=F64)
    left, right = (Stiefel(k, k, field=field).random_point(dtype=F64) for k in (n, p))
    g = noise(x)
    moved = direction(manifold, left @ x[1] @ right, 10.0**exponent * (left @ g[1] @ right))
    close(moved, left @ direction(manifold, x, g)[1] @ right, 1e-9)


@slow
@pytest.mark.parametrize("manifold", MANIFOLDS, ids=repr)
def test_every_manifold_steps_downhill_at_any_scale_and_rests_at_zero(manifold, either_path):
    stepper, x = Muon(manifold, eps=0), manifold.random_point(2)
    g = noise(x)

    def stepped(scale):
        grads = torch.utils._pytree.tree_map(lambda a: a * scale, g)
        y, state = stepper.step(0.01, x, grads)
        stepper.check(y, state)
        return y

    y = stepped(1.0)
    assert manifold.contains(y).all()
    for scale in (2.0**-90, 2.0**90):
        close(stepped(scale), y, 1e-5)
    columns = map(leaves, (x, y, g, stepped(0.0)))
    for leaf, a, b, own, rest in zip(parts(manifold), *columns, strict=True):
        assert (leaf.inner(a, leaf.riemannian_gradient(a, own), leaf._toward(a, b)) < 0).all()
        assert leaf._toward(a, rest).abs().max() < 1e-4


@pytest.mark.parametrize("manifold", [Sphere(4), manopt.SPD(2), manopt.PoincareBall(3)], ids=repr)
def test_vectors_and_other_metrics_move_by_the_rate(manifold):
    x = manifold.random_point(3, dtype=F64)
    g = noise(x)
    v = manifold.riemannian_gradient(x, g)
    unit = v / manifold.norm(x, v).reshape(3, *[1] * len(manifold.shape))
    close(Muon(manifold).step(0.01, x, g)[0], manifold.retract(x, -0.01 * unit), 1e-6)


def test_the_rate_is_the_angle_of_every_plane_of_a_rotation(device, either_path):
    x = manopt.Orthogonal(4).random_point(dtype=F64, device=device)
    y, _ = Muon(manopt.Orthogonal(4)).step(0.1, x, noise(x))
    angles = torch.linalg.eigvals((x.T @ y).cpu()).angle().abs()
    close(angles, torch.full((4,), math.atan(0.1), dtype=F64), 1e-7)


def test_each_factor_of_a_product_steps_as_alone():
    factors = {"q": Stiefel(5, 2), "bias": Euclidean(3), "scale": Euclidean()}
    x = Product(factors).random_point(2, dtype=F64)
    g = noise(x)
    y, _ = Muon(Product(factors)).step(0.1, x, g)
    close(y["q"][0], Muon(factors["q"]).step(0.1, x["q"][0], g["q"][0])[0])
    close(y["bias"], x["bias"] - 0.1 * 3**0.5 * g["bias"] / g["bias"].norm(dim=-1, keepdim=True))
    close(y["scale"], x["scale"] - 0.1 * g["scale"].sign())


@slow
def test_a_subclass_with_a_smaller_tangent_space_loses_the_closed_form():
    class Hollow(manopt.Symmetric):
        def project(self, a):
            return super().project(a) * (1 - torch.eye(self.n).to(a))

    x = torch.zeros(3, 4, 4, dtype=F64)
    require_steepest(Hollow(4), x, noise(x), 0.02)


@slow
def test_a_run_converges_and_resumes_from_a_checkpoint(tmp_path):
    manifold = Stiefel(8, 3)
    stepper = Muon(manifold, momentum=0.5, adjust_lr_fn="original")
    start, target = manifold.random_point(2)
    rates = manopt.schedules.cosine(0.2, 80)
    whole, _ = stepper.many_steps(rates, 80, lambda x: x - target, start)
    close(whole, target, 0.01)
    x, state = stepper.many_steps(rates, 70, lambda x: x - target, start)
    manopt.save(tmp_path / "run.pt", stepper, x, state)
    loaded, x, state = manopt.load(tmp_path / "run.pt")
    assert loaded == stepper == pickle.loads(pickle.dumps(stepper))
    same(loaded.many_steps(rates, 10, lambda x: x - target, x, state, first_step=70)[0], whole)


@slow
def test_a_step_compiles_whole(compiler):
    manifold = Product((Stiefel(3, 2), Euclidean(3, 2)))
    stepper, x = Muon(manifold), manifold.random_point()
    x, state = stepper.step(0.01, x, g := noise(x))
    compiled = torch.compile(stepper.step, fullgraph=True, backend="aot_eager")
    close(compiled(0.01, x, g, state), stepper.step(0.01, x, g, state), 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": 1},
        {"ns_coefficients": (1, 2)},
        {"ns_coefficients": (1, 2, math.nan)},
        {"ns_steps": 100},
        {"eps": -1},
        {"adjust_lr_fn": "adamw"},
        {"ns_bfloat16": True, "ns_steps": None},
    ],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Muon(Sphere(3), **options)


def test_a_rule_gets_each_factor_and_a_copy_of_its_point():
    seen = []

    @dataclass(frozen=True)
    class Nosy(manopt.Stepper):
        def direction(self, g, state, context):
            seen.append((context.manifold, context.point.clone()))
            context.point.zero_()
            return g, state

    factors = (Sphere(3), Stiefel(4, 2))
    x = Product(factors).random_point(dtype=F64)
    y, _ = Nosy(Product(factors)).step(0.1, x, g := noise(x))
    assert [manifold for manifold, _ in seen] == [*factors]
    same(tuple(point for _, point in seen), x)
    close(y, manopt.GradientDescent(Product(factors)).step(0.1, x, g)[0])


@slow
@pytest.mark.parametrize("manifold", [Stiefel(5, 2), Euclidean(2, 3), Oblique(2, 2)], ids=repr)
def test_gradients_pass_through_a_step_and_are_finite_at_rest(manifold):
    def stepped(a, g):
        return Muon(manifold).step(0.1, manifold.project(a), g, differentiable=True)[0]

    a, g = (torch.randn(manifold.shape, dtype=F64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(stepped, (a, g), fast_mode=True)
    assert all(d.isfinite().all() for d in torch.autograd.grad(stepped(a, 0 * g).sum(), (a, g)))
