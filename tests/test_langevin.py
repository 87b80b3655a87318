"""`Langevin` and its optimizer as tools: seeds, resuming, compiling and refusals."""

import copy
import functools
import io
import math

import pytest
import torch
from networks import network, train
from support import BAND, F64, MANIFOLDS, close, each, noise, parts, same, scaled

import manopt
from manopt import SPD, Euclidean, Langevin, Product, Sphere, Stiefel
from manopt.manifolds._diffusion import obstacle
from manopt.optim import RiemannianLangevin

slow = pytest.mark.slow
momenta = pytest.mark.parametrize("momentum", [0.0, 0.8])
MIXED = Product({"u": Stiefel(4, 2), "s": SPD(2), "z": Euclidean(2, field="complex")})
RATES = manopt.schedules.cosine(0.01, 8, 0.001)


def pull(x):
    return each(torch.sin, x)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_at_temperature_zero_it_descends():
    M = Sphere(4)
    x = M.random_point(3, dtype=F64)
    peers = {0.0: manopt.GradientDescent(M), 0.8: manopt.Momentum(M, 0.8, dampening=0.0)}
    for momentum, peer in peers.items():
        found = Langevin(M, 0.0, momentum).many_steps(0.05, 6, pull, x)[0]
        close(found, peer.many_steps(0.05, 6, pull, x)[0])


def test_flat_steps_are_independent_and_normal(dtype):
    stepper = Langevin(Product((Euclidean(), Euclidean())), temperature=4.0)
    zero = (torch.zeros(20000, dtype=dtype),) * 2
    first, state = stepper.step(0.125, zero, zero)
    draws = torch.stack([*first, *stepper.step(0.125, zero, zero, state)[0], first[0].roll(1)])
    close(draws.cov(), torch.eye(5, dtype=dtype), 0.04)
    levels = torch.special.ndtr(draws[:4].flatten().sort().values)
    close(levels, torch.linspace(0, 1, 80000, dtype=dtype), 1.95 / math.sqrt(80000))  # Kolmogorov.


def test_the_seed_decides_the_noise():
    x = torch.zeros(3)

    def moved(global_seed, seed=None):
        torch.manual_seed(global_seed)
        return Langevin(Euclidean(3), seed=seed).step(0.1, x, x)[0]

    same(moved(1), moved(1))
    same(moved(1, seed=5), moved(2, seed=5))
    assert (moved(1) != moved(2)).all()
    assert (moved(1, seed=5) != moved(1, seed=6)).all()


@momenta
def test_a_run_is_the_same_by_steps_and_through_a_checkpoint(momentum, tmp_path, either_path):
    stepper, start = (
        Langevin(MIXED, 0.5, momentum, seed=3, measure="entries"),
        MIXED.random_point(2),
    )
    whole = stepper.many_steps(RATES, 4, pull, start)
    x, state = start, None
    for i in range(2):
        x, state = stepper.step(RATES(i), x, pull(x), state)
    manopt.save(tmp_path / "run.pt", stepper, x, state)
    loaded, x, state = manopt.load(tmp_path / "run.pt")
    assert loaded == stepper
    same(loaded.many_steps(RATES, 2, pull, x, state, first_step=2), whole)


@slow
@momenta
def test_compiled_steps_draw_the_same_noise(momentum, compiler):
    stepper = Langevin(Sphere(3), momentum=momentum, seed=1)
    x = stepper.manifold.random_point(2, dtype=F64)
    close(*(stepper.many_steps(RATES, 9, pull, x, compile=c) for c in (True, False)), 1e-10)


@slow
def test_the_compiled_optimizer_draws_the_same_noise(compiler):
    def run(wrap):
        torch.manual_seed(0)
        layer = manopt.nn.unit_norm(torch.nn.Linear(3, 2, dtype=F64))
        optimizer = RiemannianLangevin(layer, momentum=0.5)
        step = wrap(optimizer.step)
        for i in range(4):
            optimizer.param_groups[0]["lr"] = RATES(i)
            layer(torch.ones(3, dtype=F64)).sum().backward()
            step()
        return layer.state_dict()

    close(run(functools.partial(torch.compile, backend="aot_eager")), run(lambda step: step))


@slow
@momenta
def test_steps_are_differentiable_with_the_noise_held(momentum):
    M = Sphere(3)
    stepper = Langevin(M, momentum=momentum, seed=0)

    def end(a, lr):
        rates = manopt.schedules.exponential(lr, 0.5)
        return stepper.many_steps(rates, 3, pull, M.project(a), differentiable=True)[0]

    inputs = torch.randn(3, dtype=F64), torch.tensor(0.05, dtype=F64)
    assert torch.autograd.gradcheck(end, [a.requires_grad_() for a in inputs])


@slow
@pytest.mark.parametrize("M", MANIFOLDS, ids=repr)
def test_it_stays_on_every_manifold_or_is_refused(M, blind):
    momentum = 0.0 if any(obstacle(leaf, True) for leaf in parts(M)) else 0.5
    if "sparse" in repr(M):
        with pytest.raises(ValueError, match="give B as a dense matrix"):
            Langevin(M)
        return
    start = M.random_point(2)
    grad = scaled(0.1, noise(start))
    x, _ = Langevin(M, momentum=momentum, measure="volume").many_steps(
        1e-3, 3, lambda _: grad, start
    )
    assert M.contains(x).all()


def test_a_bad_step_changes_nothing_but_a_skipped_one_moves_the_seed(either_path):
    M, bad = Sphere(3), torch.full((3,), math.nan)
    stepper = Langevin(M, momentum=0.5, nonfinite="skip")
    x, state = stepper.step(0.01, M.random_point(), torch.ones(3))
    y, after = stepper.step(0.02, x, bad, state)
    same(y, x)
    assert {key for key in state if not torch.equal(state[key], after[key])} == {"seed", "skipped"}
    with pytest.raises(manopt.NonFiniteError) as caught:
        Langevin(M, momentum=0.5).many_steps(0.02, 1, lambda _: bad, x, state)
    same(caught.value.x, x)


class Tilted(SPD):
    def retract(self, x, v):
        return x + v + v @ torch.linalg.solve(x, v) / 2


@pytest.mark.parametrize(
    ("M", "options", "error", "message"),
    [
        (Sphere(3), {"temperature": -1}, ValueError, "temperature"),
        (Sphere(3), {"temperature": math.inf}, ValueError, "temperature"),
        (Sphere(3), {"momentum": 1}, ValueError, "momentum"),
        (Sphere(3), {"seed": 1.5}, TypeError, "seed"),
        (Sphere(3), {"seed": -1}, ValueError, "seed"),
        (Sphere(3), {"measure": "haar"}, ValueError, "measure must be .*entries.*volume"),
        (SPD(2), {}, ValueError, "give measure= .*lower triangle.*Riemannian volume"),
        (manopt.Elliptope(4, 2), {"measure": "entries"}, ValueError, "no one meaning"),
        (Stiefel(5, 2, B=BAND.to_sparse()), {}, ValueError, "square root of B"),
        (Product((Sphere(3), Tilted(2))), {}, ValueError, "its own retract"),
        (manopt.Simplex(3), {"momentum": 0.5}, ValueError, "use momentum=0"),
        (SPD(2, metric="bures-wasserstein"), {"momentum": 0.5}, ValueError, "use momentum=0"),
    ],
)
def test_bad_options_and_wrong_laws_are_refused(M, options, error, message):
    with pytest.raises(error, match=message):
        Langevin(M, **options)
    if not isinstance(M, Product):
        group = {"params": [torch.nn.Parameter(M.random_point())], "manifold": M}
        with pytest.raises(error, match=message):
            RiemannianLangevin([group], **options)


def test_a_learned_curvature_is_refused():
    ball = manopt.PoincareBall(2, c=manopt.Curvature(1.0))
    with pytest.raises(ValueError, match="learned curvature"):
        RiemannianLangevin(manopt.nn.HyperbolicEmbedding(3, ball))


def test_the_state_of_another_stepper_is_refused():
    M = Sphere(3)
    x, state = manopt.GradientDescent(M).step(0.1, M.random_point(), torch.ones(3))
    with pytest.raises(ValueError, match="seed"):
        Langevin(M).step(0.1, x, x, state)


@momenta
@pytest.mark.parametrize("kind", [torch.float32, pytest.param(torch.bfloat16, marks=slow)])
@pytest.mark.parametrize("stop", [0, 2])
def test_the_optimizer_resumes_bit_for_bit(momentum, kind, stop):
    model = network(kind)
    optimizer = RiemannianLangevin(model, temperature=0.1, momentum=momentum)
    train(model, optimizer, stop)
    weights, state = through_a_file((model.state_dict(), optimizer.state_dict()))
    other = network(kind, seed=1)
    other.load_state_dict(weights)
    (resumed := RiemannianLangevin(other)).load_state_dict(state)
    same(train(other, resumed, 2), train(model, optimizer, 2))
    manopt.nn.check(other)


@pytest.mark.parametrize("seed", [None, 7])
def test_each_parameter_and_each_row_of_a_sparse_gradient_has_its_own_noise(seed):
    tables = [torch.nn.Embedding(4, 3, sparse=True, _weight=torch.zeros(4, 3)) for _ in range(3)]
    groups = [{"params": [t.weight for t in some]} for some in (tables[:2], tables[2:])]
    optimizer = RiemannianLangevin(groups, seed=seed)
    sum(0 * table(torch.tensor(1)).sum() for table in tables).backward()
    optimizer.step()
    copy.deepcopy(optimizer).step()
    assert len(torch.cat([table.weight for table in tables]).unique()) == 36


def test_a_rule_of_ones_own_may_draw_noise():
    class Forgetful(manopt.Stepper):
        def direction(self, g, state, context):
            return (context.noise() - context.noise()) / context.lr, {}

    class Walk(Forgetful):
        draws_noise = True

    x = torch.zeros(5000, 2)
    assert Walk(Euclidean(2)).step(0.1, x, x)[0].var() == pytest.approx(2, rel=0.05)
    with pytest.raises(TypeError, match="draws_noise"):
        Forgetful(Euclidean(2)).step(0.1, x, x)


@pytest.mark.parametrize("M", [Sphere(3), MIXED], ids=["sphere", "product"])
def test_a_seeded_run_does_not_go_on_without_its_state(M):
    stepper, start = Langevin(M, seed=0, measure="volume"), M.random_point()

    def by_step(x, *state):
        return stepper.step(0.01, x, pull(x), *state)

    def by_loop(x, *state):
        return stepper.many_steps(0.01, 1, pull, x, *state)

    for advance in (by_step, by_loop):
        first, (x, state) = advance(start), advance(start)
        same(first[0], x)
        with pytest.raises(ValueError, match="repeats the noise"):
            advance(x)
        advance(x, state)


def test_a_frozen_or_unused_parameter_stays():
    used, frozen, unused = (torch.nn.Parameter(torch.zeros(2)) for _ in range(3))
    optimizer = RiemannianLangevin([used, frozen, unused])
    for _ in range(2):
        before = frozen.detach().clone()
        optimizer.zero_grad()
        (used + frozen).sum().backward()
        optimizer.step()
        frozen.requires_grad_(False)
    same(frozen.detach(), before)
    assert not unused.any()


def test_decoupled_decay_is_refused():
    weights = [torch.nn.Parameter(torch.zeros(2))]
    with pytest.raises(ValueError, match="decoupled_weight_decay must be False"):
        manopt.optim.RiemannianOptimizer(
            weights, Langevin, momentum=0.5, weight_decay=1.0, decoupled_weight_decay=True
        )
