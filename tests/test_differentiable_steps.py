"""Gradients through `step` and `many_steps`, against finite differences and closed forms."""

import gc
import math
import pickle
import weakref
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rules import InPlace, Lion, Normalised, Shampoo
from support import (
    F64,
    MANIFOLDS,
    STEPPERS,
    Cylinder,
    close,
    each,
    entries,
    leaves,
    same,
    wavy_cost,
)
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import manopt
from manopt import SPD, Adam, Euclidean, GradientDescent, Momentum, Product, Sphere, Stiefel
from manopt._kernels import Kernel

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # From torch's forward mode.
CHECK = {"fast_mode": True, "atol": 1e-7, "rtol": 1e-6, "check_undefined_grad": False}
MIXED = Product({"u": Stiefel(3, 2), "v": Euclidean(2, field="complex")}, weights={"u": 2, "v": 1})
FAMILIES = [
    Sphere(3),
    Stiefel(4, 2),
    manopt.SpecialOrthogonal(3),
    manopt.Grassmann(4, 2, retraction="cayley"),
    manopt.FixedRank(4, 3, 2),
    manopt.Elliptope(4, 2),
    manopt.DoublyStochastic(3),
    SPD(2, metric="log-euclidean"),
    manopt.Lorentz(2),
]


def variable(*values, **options):
    return torch.tensor(values, dtype=F64, **options).squeeze().requires_grad_()


def unrolled(stepper, x, data=(0.7, 0.1)):
    """Two steps as a function of the rates, the data and the start; and those arguments."""
    base = wavy_cost(stepper.manifold, x)

    def run(rates, data, *xs, differentiable=True):
        parts = iter(xs)
        gradient = manopt.gradient(lambda y: (value := base(y)) * (data[0] + data[1] * value))
        y, state = stepper.many_steps(
            lambda i: rates[i],
            2,
            gradient,
            each(lambda _: next(parts), x),
            differentiable=differentiable,
        )
        slots = [a for a in state.values() if a.dtype != torch.int64]
        return torch.cat([entries(a).flatten() for a in (*leaves(y), *slots)])

    device = leaves(x)[0].device
    numbers = variable(0.05, 0.08, device=device), variable(*data, device=device)
    return run, (*numbers, *(a.clone().requires_grad_() for a in leaves(x)))


def check(stepper, *batch, device=None):
    x = stepper.manifold.random_point(*batch, dtype=F64, device=device)
    run, arguments = unrolled(stepper, x)
    close(run(*arguments), run(*arguments, differentiable=False), 1e-11)
    assert gradcheck(run, arguments, **CHECK)


def test_on_each_device(device):
    check(Adam(Stiefel(4, 2)), 2, device=device)


@slow
@pytest.mark.parametrize("manifold", MANIFOLDS, ids=repr)
@pytest.mark.parametrize("name", ["amsgrad", "own"])
def test_every_manifold(manifold, name):
    check(STEPPERS[name](manifold))


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(make, id=name, marks=[slow] * (name not in ("element", "own")))
        for name, make in (
            STEPPERS | {rule.__name__: rule for rule in (Lion, Normalised, Shampoo)}
        ).items()
    ],
)
def test_every_stepper(make):
    check(make(MIXED if make is not Shampoo else Euclidean(3, 3)))


@slow
@pytest.mark.parametrize("manifold", [Euclidean(3, 2), Stiefel(4, 2), MIXED], ids=repr)
def test_muon(manifold):
    check(manopt.Muon(manifold))


@slow
@pytest.mark.parametrize("manifold", [*FAMILIES, Stiefel(4, 2, retraction="qr")], ids=repr)
def test_a_batch_on_the_path_of_accelerators(manifold, blind):
    check(Adam(manifold), 5)


@slow
@pytest.mark.parametrize("manifold", FAMILIES, ids=repr)
def test_second_derivatives(manifold):
    assert gradgradcheck(*unrolled(Adam(manifold), manifold.random_point(dtype=F64)), **CHECK)


@slow
@pytest.mark.parametrize(
    ("manifold", "x"),
    [
        (Stiefel(4, 2), torch.eye(4, 2)),
        (manopt.SpecialOrthogonal(3), torch.eye(3)),
        (SPD(3), torch.eye(3)),
        (SPD(3, metric="log-euclidean"), torch.eye(3)),
        (SPD(3, metric="bures-wasserstein"), torch.eye(3)),
        (manopt.PSDFixedRank(4, 2), torch.eye(4, 2)),
        (manopt.PoincareBall(2), torch.zeros(2)),
        (manopt.Lorentz(2), torch.eye(3)[0]),
    ],
    ids=lambda a: "" if torch.is_tensor(a) else repr(a),
)
def test_steps_of_length_zero_at_tied_values(manifold, x):
    run, arguments = unrolled(Momentum(manifold), x.double(), data=(0.0, 0.0))
    assert gradcheck(run, arguments, check_forward_ad=True, **CHECK)
    assert gradgradcheck(run, arguments, **CHECK)


@pytest.mark.parametrize("rate", [0.0, 1e-9, 0.005, 0.3, 30.0])
def test_the_derivative_of_the_polar_retraction_is_not_truncated(rate, either_path):
    manifold = Stiefel(5, 3)
    x = manifold.random_point(dtype=F64)
    g, weights, lr = manifold.random_tangent(x), torch.randn_like(x), variable(rate)
    # With gᵀg = QΛQᵀ, the new point is (x − ηg)Q(I + η²Λ)^(−1/2)Qᵀ.
    values, q = torch.linalg.eigh(g.T @ g)
    exact = (x - lr * g) @ (q * (1 + lr**2 * values).rsqrt()) @ q.T
    ours = GradientDescent(manifold).step(lr, x, g, differentiable=True)[0]
    values = [(y * weights).sum() for y in (ours, exact)]
    for _ in range(2):
        values = [torch.autograd.grad(value, lr, create_graph=True)[0] for value in values]
        close(*values, 1e-12)


@given(st.integers(0, 2**31), st.integers(0, 4), st.floats(0.01, 100), st.integers(1, 3))
@slow
def test_descent_on_a_quadratic_has_its_closed_form(seed, steps, scale, batch):
    torch.manual_seed(seed)
    root = torch.randn(3, 3, dtype=F64, requires_grad=True)
    x, centre = torch.randn(2, batch, 3, dtype=F64, requires_grad=True)
    a, lr = scale * root @ root.T, variable(0.05 / scale)
    gradient = manopt.gradient(lambda y: ((y - centre) @ a * (y - centre)).sum(-1) / 2)
    ours = GradientDescent(Euclidean(3)).many_steps(lr, steps, gradient, x, differentiable=True)[0]
    exact = centre + (x - centre) @ torch.matrix_power(torch.eye(3) - lr * a, steps)
    options = {"retain_graph": True, "materialize_grads": True}
    inputs = (root, x, centre, lr)
    close(*(torch.autograd.grad(y.sin().sum(), inputs, **options) for y in (ours, exact)), 1e-9)


@pytest.mark.parametrize("make", [Adam, manopt.RMSProp])
@pytest.mark.parametrize("manifold", [Euclidean(2), Sphere(3)], ids=repr)
def test_a_zero_gradient_has_the_slope_one_over_eps(make, manifold, dtype):
    x = manifold.random_point(dtype=dtype)
    g, weights = torch.zeros_like(x, requires_grad=True), torch.randn_like(x)
    y, _ = make(manifold, eps=0.01).step(0.1, x, g, differentiable=True)
    (found,) = torch.autograd.grad(y, g, weights)
    close(found, -0.1 / 0.01 * manifold.to_tangent(x, weights), 1e-4)


def test_one_step_by_its_rate_point_gradient_and_state():
    stepper = Adam(Stiefel(4, 2))
    x = stepper.manifold.random_point(dtype=F64)
    x, state = stepper.step(0.1, x, torch.randn_like(x))

    def step(lr, x, g, m, v):
        given = state | {"first_moment": m, "second_moment": v}
        y, new = stepper.step(lr, x, g, given, differentiable=True)
        return torch.cat([a.flatten() for a in (y, new["first_moment"], new["second_moment"])])

    tensors = (x, torch.randn_like(x), state["first_moment"], state["second_moment"] + 0.1)
    assert gradcheck(step, (variable(0.1), *(a.requires_grad_() for a in tensors)), **CHECK)


class Rayleigh:
    """Three steps on the sphere in several ways, each judged against a formula written out."""

    def __init__(self, dtype=F64):
        self.a = torch.randn(3, 3, dtype=dtype, requires_grad=True)
        self.x = Sphere(3).random_point(dtype=dtype).requires_grad_()
        self.lr, self.stepper = variable(0.2), GradientDescent(Sphere(3))

    def cost(self, x):
        return x @ self.a @ x

    def exact(self, first_order=False, steps=3):
        x = self.x
        for _ in range(steps):
            g = (self.a + self.a.T) @ x
            g = g.detach() if first_order else g
            x = x - self.lr * (g - (g @ x) * x)
            x = x / x.norm()
        return x

    def many(self, gradient, steps=3, **options):
        run = self.stepper.many_steps
        return run(self.lr, steps, gradient, self.x, differentiable=True, **options)[0]

    def singly(self, gradient):
        x, state = self.x, None
        for _ in range(3):
            x, state = self.stepper.step(self.lr, x, gradient(x), state, differentiable=True)
        return x

    def judge(self, y, exact=None, atol=1e-12):
        inputs = [a for a in (self.a, self.x, self.lr) if a.requires_grad]
        found = [
            (z, torch.autograd.grad(z[0], inputs, retain_graph=True, materialize_grads=True))
            for z in (y, self.exact() if exact is None else exact)
        ]
        close(*found, atol)


@pytest.mark.parametrize("fixed_start", [False, True])
def test_no_natural_gradient_function_drops_a_term(fixed_start, dtype):
    p = Rayleigh(dtype)
    p.x.requires_grad_(not fixed_start)
    plain, buffer = manopt.gradient(p.cost), torch.zeros(3, dtype=dtype)

    def by_autograd(x):
        return torch.autograd.grad(p.cost(x.requires_grad_()), x, create_graph=True)[0]

    for y in (
        p.many(plain),
        p.many(lambda x: plain(2 * x) / 2),
        p.many(by_autograd),
        p.many(lambda x: (p.a + p.a.T) @ x.mul_(2) / 2),
        p.many(lambda x: buffer.copy_(plain(x))),
        p.singly(plain),
        p.singly(lambda x: manopt.gradient(lambda z: p.cost(z))(x)),
        p.singly(manopt.gradient(p.cost, differentiable=True)),
    ):
        p.judge(y, atol=100 * torch.finfo(dtype).eps)


def test_a_gradient_that_is_meant_as_a_constant_is_one():
    p = Rayleigh()
    plain = manopt.gradient(p.cost)
    for run in (p.many, p.singly):
        for gradient in (lambda x: plain(x).detach(), torch.no_grad()(lambda x: plain(x))):
            p.judge(run(gradient), p.exact(first_order=True))


def test_constant_gradients_go_with_a_backward_pass_after_each_step():
    p = Rayleigh()

    def gradient(x):
        p.cost(x).backward(inputs=[p.x], retain_graph=True)
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(p.cost(leaf), leaf)[0]

    y = p.singly(gradient)
    p.judge(y, p.exact(first_order=True))
    close(pickle.loads(pickle.dumps(y)), y)


def test_a_graph_that_was_lost_is_reported():
    p = Rayleigh()
    plain = manopt.gradient(p.cost)
    with pytest.raises(ValueError, match="create_graph=True"):
        p.many(lambda x: torch.autograd.grad(p.cost(x), x)[0])
    with pytest.raises(ValueError, match="create_graph=True"):
        p.singly(lambda x: torch.autograd.grad(p.cost(x), x)[0])
    with pytest.raises(TypeError, match="computed in torch"):
        p.many(lambda x: x.detach().numpy())
    with pytest.raises(ValueError, match="calling that again"):
        p.singly(manopt.gradient(lambda x: x @ torch.randn_like(x)))
    with pytest.raises(ValueError, match="leave out compile"):
        p.many(plain, compile=True)
    with pytest.raises(ValueError, match="differentiable must be"):
        p.stepper.step(0.1, p.x, p.x, differentiable="yes")


@pytest.mark.parametrize(
    ("change", "fixed_start"),
    [
        *[(lambda f, x: f(x).clamp(-1, 1), fixed) for fixed in (False, True)],
        *[(lambda f, x: f(x) + 0.1 * x, fixed) for fixed in (False, True)],
        (lambda f, x: f(x).add_(0.1 * x), False),
        (lambda f, x: f(x).view(3), False),
        (lambda f, x: f(x).numpy(force=True), False),
        (lambda f, x: 2 * f(x.detach()), False),
        (lambda f, x: f(2 * x.flip(0)) / 2, False),
    ],
)
def test_a_changed_gradient_that_has_lost_its_graph_is_refused(change, fixed_start):
    p = Rayleigh()
    p.x.requires_grad_(not fixed_start)
    plain, kept = manopt.gradient(p.cost), manopt.gradient(p.cost, differentiable=True)
    with pytest.raises(ValueError, match="kept no graph at this x"):
        p.singly(lambda x: change(plain, x))
    p.singly(lambda x: change(torch.no_grad()(lambda y: plain(y)), x))
    # A gradient at the end of a run casts no suspicion on the next from the same start.
    plain(p.singly(lambda x: change(kept, x)))
    p.judge(p.singly(lambda x: 1 * kept(x)))
    plain(p.x)  # Nor does one that is seen to have no part in grad.
    p.judge(p.singly(kept))


def test_forward_mode_follows_a_gradient_that_keeps_no_graph():
    x, v = torch.randn(2, 3, dtype=F64)
    gradient = manopt.gradient(lambda y: y.pow(4).sum() / 4)
    with forward_ad.dual_level():
        y = forward_ad.make_dual(x, v)
        y, _ = GradientDescent(Euclidean(3)).step(0.1, y, gradient(y) + y, differentiable=True)
        close(forward_ad.unpack_dual(y).tangent, v - 0.1 * (3 * x**2 + 1) * v)


@pytest.mark.parametrize("kind", ["recorded", "once", "numpy"])
def test_a_cost_with_a_backward_of_its_own(kind):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            result = 2 * grad * ctx.saved_tensors[0]
            return torch.from_numpy(result.numpy(force=True)) if kind == "numpy" else result

        if kind == "once":
            backward = staticmethod(torch.autograd.function.once_differentiable(backward.__func__))

    x, run = variable(1, 2), GradientDescent(Euclidean()).many_steps
    gradient = manopt.gradient(lambda y: Square.apply(y) + y**2)
    if kind == "recorded":
        run(0.1, 1, gradient, x, differentiable=True)[0].sum().backward()
        close(x.grad, torch.full_like(x, 0.6))
    else:
        with pytest.raises(NotImplementedError, match="SquareBackward has none"):
            run(0.1, 1, gradient, x, differentiable=True)


def test_the_start_may_also_be_data():
    x = variable(1, 2)
    gradient = manopt.gradient(lambda y: (y * x).sum())
    y, _ = GradientDescent(Euclidean()).step(0.1, x, gradient(x), differentiable=True)
    close(torch.autograd.grad(y.sum(), x)[0], torch.full_like(x, 0.9))


def test_without_the_flag_or_under_no_grad_nothing_has_a_graph():
    p = Rayleigh()
    plain = manopt.gradient(p.cost)
    results = [plain(p.x), p.stepper.many_steps(p.lr, 3, plain, p.x)[0]]
    with torch.no_grad():
        results += [p.singly(plain), p.many(lambda x: torch.autograd.grad(p.cost(x), x)[0])]
    assert not any(y.requires_grad for y in results)
    close(results[1:], [p.exact().detach()] * 3)
    same(pickle.loads(pickle.dumps(results[0])), results[0])


@slow
def test_old_gradients_do_not_keep_their_costs_alive():
    p = Rayleigh()
    held, x, stepper = weakref.ref(p), p.x, p.stepper
    p.g = g = manopt.gradient(p.cost)(x)
    manopt.gradient(torch.sum)(x)
    del p
    gc.collect()
    assert held() is None
    with pytest.raises(ValueError, match="calling that again"):
        stepper.step(0.1, x, g, differentiable=True)


@slow
def test_bad_arguments_are_named_where_a_step_is_blind(blind):
    x, stepper = torch.tensor([0.6, 0.8]), GradientDescent(Sphere(2))
    state = stepper.step(0.1, x, x)[1]
    with pytest.raises(ValueError, match="lr must be finite and not negative"):
        stepper.step(variable(-1), x, x, differentiable=True)
    with pytest.raises(ValueError, match="far from its manifold"):
        stepper.step(0.1, 3 * x, x, state, differentiable=True)
    with pytest.raises(ValueError, match="far from its manifold"):
        torch.func.grad(lambda y: stepper.step(0.1, y, x, differentiable=True)[0].sum())(3 * x)


@slow
@pytest.mark.parametrize("manifold", FAMILIES, ids=repr)
def test_single_precision_agrees_with_double(manifold):
    x, found = manifold.random_point(dtype=torch.float32), []
    for start in (x, x.double()):
        torch.manual_seed(1)
        run, arguments = unrolled(Adam(manifold), start)
        found.append([a.double() for a in torch.autograd.grad(run(*arguments).sum(), arguments)])
    close(*found, 1e-4, 1e-4)


def test_kernels_are_passed_by(monkeypatch):
    p = Rayleigh()
    p.lr = torch.tensor(0.2, dtype=F64)
    monkeypatch.setattr(Kernel, "bind", None)
    monkeypatch.setattr(Kernel, "apply", None)
    p.judge(p.stepper.many_steps(0.2, 3, manopt.gradient(p.cost), p.x, differentiable=True)[0])


def test_a_callback_sees_the_graph_and_may_end_the_run():
    p, path = Rayleigh(), []
    recorder = manopt.Recorder(p.cost, Sphere(3), p.x, keep_points=True)

    def callback(i, x, state):
        recorder(i, x, state)
        path.append(x.clone())
        x.zero_()
        return i == 2

    p.judge(p.many(manopt.gradient(p.cost), 10, callback=callback))
    p.judge(path[0], p.exact(steps=1))
    same(recorder.points[1:], torch.stack(path).detach())
    assert not recorder.history.cost.requires_grad
    assert p.a.grad is None


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_step_leaves_no_nan_in_the_gradients(bad, either_path):
    p, factors = Rayleigh(), iter([1, bad, 1, 1, 1, bad])
    gradient = manopt.gradient(lambda x: next(factors) * p.cost(x))
    y, state = GradientDescent(Sphere(3), nonfinite="skip").many_steps(
        p.lr, 4, gradient, p.x, differentiable=True
    )
    p.judge(y)
    assert (state["step"], state["skipped"], state["pending"]) == (3, 1, 0)
    with pytest.raises(manopt.NonFiniteError, match="After 1 good steps") as caught:
        p.many(gradient)
    p.judge(caught.value.x, p.exact(steps=1))


def test_under_vmap_a_bad_step_is_nan_and_counted():
    x, grads = variable(1, 0), torch.tensor([[0, 1], [0, math.nan]], dtype=F64)

    def step(g, **options):
        return Momentum(Sphere(2), **options).step(1.0, x, g, differentiable=True)

    y, state = torch.vmap(step)(grads)
    close(y[0], torch.tensor([1, -1], dtype=F64) / 2**0.5)
    assert y[1].isnan().all()
    assert state["pending"].tolist() == [0, 1]
    with pytest.raises(ValueError, match="nonfinite='raise' there"):
        torch.vmap(step)(grads, nonfinite="skip")


@slow
@pytest.mark.parametrize("manifold", [Stiefel(4, 2), SPD(2), manopt.PoincareBall(2)], ids=repr)
@pytest.mark.parametrize("make", [Adam, InPlace])
def test_transforms_agree_with_autograd(manifold, make):
    run, arguments = unrolled(make(manifold), manifold.random_point(dtype=F64))

    def total(*given):
        return run(*given).sin().sum()

    def twice(tensors):
        return each(lambda a: torch.stack([a, a]), tensors)

    expected = torch.autograd.grad(total(*arguments), arguments)
    arguments = each(torch.detach, arguments)
    batched = torch.vmap(torch.func.grad(total, (0, 1, 2)))
    close(batched(*twice(arguments)), twice(expected), 1e-10)
    close(torch.func.jacfwd(total, (0, 1, 2))(*arguments), expected, 1e-10)


@slow
def test_forward_mode_at_a_zero_second_moment():
    x = torch.ones(2, dtype=F64)
    with forward_ad.dual_level():
        g = forward_ad.make_dual(0 * x, x)
        y, _ = Adam(Euclidean(), eps=0.5).step(0.1, x, g, differentiable=True)
        close(forward_ad.unpack_dual(y).tangent, -0.2 * x)


@slow
def test_a_compiled_step(compiler):
    stepper, x = Adam(Stiefel(4, 2)), Stiefel(4, 2).random_point(dtype=F64)
    x, state = stepper.step(0.1, x, torch.randn_like(x))
    inputs = variable(0.1), x.requires_grad_(), torch.randn_like(x, requires_grad=True)

    def step(*given):
        return stepper.step(*given, state, differentiable=True)[0]

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    close(*(torch.autograd.grad(f(*inputs).sin().sum(), inputs) for f in (compiled, step)), 1e-10)


def test_a_schedule_of_tensors():
    lr, gamma, x = variable(0.3), variable(0.5), torch.zeros((), dtype=F64)
    rates = manopt.schedules.warmup(manopt.schedules.exponential(lr, gamma), 2)
    run = GradientDescent(Euclidean()).many_steps
    y, _ = run(rates, 4, lambda x: -torch.ones_like(x), x, differentiable=True)
    close(torch.stack(torch.autograd.grad(y, (lr, gamma))), torch.tensor([3, 0.3], dtype=F64))
    with pytest.raises(ValueError, match="lr must be finite and not negative"):
        manopt.schedules.cosine(-lr, 3)
    with pytest.raises(ValueError, match="lr must be finite and not negative"):
        GradientDescent(Euclidean()).step(-lr, x, x, differentiable=True)


def test_half_precision_keeps_the_path_through_the_point():
    stepper, x = GradientDescent(Euclidean()), torch.ones(2, dtype=torch.bfloat16)
    x, state = stepper.step(1e-3, x, x)
    y, new = stepper.step(0.25, x.requires_grad_(), 2 * x, state, differentiable=True)
    same((y, new), stepper.step(0.25, x, 2 * x, state))
    same(torch.autograd.grad(y.sum(), x)[0], torch.full_like(x, 0.5))


def test_the_fields_of_a_rule_and_a_curvature_get_gradients():
    @dataclass(frozen=True, eq=False)
    class Scaled(manopt.Stepper):
        gain: torch.Tensor = None

        def direction(self, g, state, context):
            return g.mul_(self.gain).mul_(g.norm()).sin_(), {}

    x = torch.tensor([0.3, -0.2], dtype=F64)

    def run(gain, c):
        stepper = Scaled(manopt.PoincareBall(2, c=c), gain)
        return stepper.many_steps(0.5, 2, torch.cos, x, differentiable=True)[0]

    assert gradcheck(run, (variable(2), variable(0.7)), **CHECK)


def test_a_rule_or_retraction_that_cuts_the_graph_is_an_error():
    class Cut(manopt.Stepper):
        @torch.no_grad()
        def direction(self, g, state, context):
            return 2 * g, {}

    class Detached(Cylinder):
        def project(self, a):
            return super().project(a.detach())

    x = variable(2, 0, 1)
    for stepper, culprit in [(Cut(Cylinder()), "Cut.direction"), (Adam(Detached()), "retraction")]:
        with pytest.raises(NotImplementedError, match=f"{culprit} .*must keep the graph"):
            stepper.step(0.1, x, x.cos(), differentiable=True)


def test_fixed_rank_takes_the_gradient_of_the_matrix():
    manifold = manopt.FixedRank(4, 3, 2)
    x, mask = manifold.random_point(dtype=F64), torch.rand(4, 3) < 0.6

    def run(x, target):
        def gradient(y):
            g = manifold.to_dense(y) - target
            return torch.sparse_coo_tensor(mask.nonzero().T, g[mask], (4, 3), check_invariants=True)

        y, _ = Momentum(manifold).many_steps(0.2, 2, gradient, x, differentiable=True)
        return manifold.to_dense(y)

    arguments = x.requires_grad_(), torch.randn(4, 3, dtype=F64, requires_grad=True)
    assert gradcheck(run, arguments, **CHECK)
