"""`measure=` of the samplers: the term between the two measures, and where one must be named."""

import copy
import math
import pickle

import pytest
import torch
from support import F64, MANIFOLDS, MASS, close, noise, same

import manopt
from manopt import SPD, Langevin, Positive, Simplex, Sphere, Stiefel
from manopt.manifolds._diffusion import obstacle
from manopt.manifolds._volume import volume_of
from manopt.optim import RiemannianLangevin

slow = pytest.mark.slow
FACTORS = (manopt.PSDFixedRank, manopt.Elliptope, manopt.Spectrahedron)
SAMPLED = [
    *(M for M in MANIFOLDS if not (M._composite or obstacle(M, False) or isinstance(M, FACTORS))),
    Stiefel(5, 3, B=MASS, metric="canonical", field="complex"),
    Stiefel(5, 5, B=MASS),
    Stiefel(4, 2, B=3 * torch.eye(4)),
    manopt.KendallShape(4, 4),
    manopt.DoublyStochastic(4),
    Positive(),
    SPD(1),
]
DIFFERING = [M for M in SAMPLED if volume_of(M)]


def short(M):
    return repr(M)[:60]


def real_rows(a):
    return (torch.view_as_real(a) if a.is_complex() else a).reshape(len(a), -1)


def log_ratio(M, x):
    """log d(entries)/d(volume), from the Gram determinants of a tangent basis in the two metrics.

    On a quotient the entries also vary along the tensors for the same point.
    """
    basis = M.to_tangent(x, noise(x.expand(M.dim, *x.shape)))
    own = M.inner(x, basis.unsqueeze(1), basis)
    if isinstance(M, manopt.Lorentz):
        basis = basis[:, 1:]
    elif isinstance(M, (manopt.FixedRank, manopt.Tucker)):
        basis = torch.stack([torch.func.jvp(M.to_dense, (x,), (v,))[1] for v in basis])
    elif M._quotient:
        p = x.shape[-1]
        seeded = torch.Generator().manual_seed(0)
        turns = torch.randn(p * p, p, p, dtype=x.dtype, generator=seeded)
        turns = turns - turns.mH
        if isinstance(M, manopt.Flag):
            turns = turns * torch.block_diag(*(torch.ones(k, k) for k in M._sizes))
        basis = torch.cat([basis, x @ turns[: torch.linalg.matrix_rank(real_rows(turns))]])
    return torch.linalg.svdvals(real_rows(basis)).log().sum() - own.logdet() / 2


@pytest.mark.parametrize("M", SAMPLED, ids=short)
def test_the_term_is_the_ratio_of_the_two_measures(M):
    points = M.random_point(3, dtype=F64)
    if isinstance(M, (SPD, Positive)):
        points = points * torch.tensor([1e-6, 1, 1e3]).view(3, *[1] * len(M.shape))
    expected = torch.stack([log_ratio(M, x) for x in points]).diff()
    volume = volume_of(M)
    assert (volume is not None) == (expected.abs().max() > 1e-5)
    if volume:
        close(volume.term(points).reshape(3, -1).sum(1).diff(), expected, 1e-6)


@pytest.mark.parametrize("metric", ["log-euclidean", "bures-wasserstein"])
def test_the_term_keeps_the_digits_of_tiny_eigenvalues(metric):
    x = torch.tensor([[1e-9, 0.6], [0.6, 1e9]], dtype=F64)
    low, high = 0.64e-9, 1e9
    slope = (high - low) / math.log(high / low)
    ratio = low * high * slope if metric == "log-euclidean" else math.sqrt(low * high * high / 2)
    term = volume_of(SPD(2, metric=metric)).term
    assert term(x) - term(torch.eye(2, dtype=F64)) == pytest.approx(math.log(ratio))


def test_a_dirichlet_law_of_torch_needs_its_measure_and_then_has_its_mean():
    M, law = Simplex(3), torch.distributions.Dirichlet(torch.tensor([1.0, 1, 8]))
    x0 = M.random_point(300)
    with pytest.raises(ValueError, match="give measure= .*'entries' means .*'volume' means"):
        manopt.sample(law.log_prob, M, x0, 30)
    result = manopt.sample(law.log_prob, M, x0, 30, warmup=30, measure="entries")
    close(result.samples.mean((0, 1)), torch.tensor([0.1, 0.1, 0.8]), 0.01)
    close(result.log_density.float(), law.log_prob(result.samples), 1e-6)


def test_the_error_names_the_factor():
    M = manopt.Product({"u": Sphere(3), "scale": Positive(2)})
    with pytest.raises(ValueError, match=r"on Positive\(2\), give measure="):
        manopt.sample(lambda x: x["u"][0], M, M.random_point(), 1)
    with pytest.raises(ValueError, match=r"on Positive\(2\), give measure="):
        Langevin(M)


@pytest.mark.parametrize("M", [Sphere(3), Stiefel(3, 2, metric="canonical"), Simplex(1)], ids=repr)
def test_where_the_measures_agree_any_will_do(M):
    x = M.random_point(dtype=F64)

    def run(measure):
        torch.manual_seed(0)
        result = manopt.sample(torch.sum, M, x, 2, warmup=0, measure=measure)
        return result.samples, Langevin(M, measure=measure).step(0.1, x, x)[0]

    same(run("entries"), run(None))
    same(run("volume"), run(None))


def test_descent_needs_no_measure():
    M = SPD(2)
    x = M.random_point()
    expected = manopt.GradientDescent(M).step(0.1, x, x)[0]
    for measure in (None, "entries"):
        close(Langevin(M, 0.0, measure=measure).step(0.1, x, x)[0], expected)


@slow
@pytest.mark.parametrize("M", DIFFERING, ids=short)
def test_a_step_in_the_entries_is_one_in_the_volume_with_the_term(M, dtype, either_path):
    """The slope of the term comes from differences, and the factor has a weight."""
    x = M.random_point(dtype=F64)
    axes = torch.eye(x.numel(), dtype=x.dtype).view(-1, *x.shape)
    axes = torch.cat([axes, 1j * axes]) if x.is_complex() else axes
    ahead, behind = (volume_of(M).term(x + h * axes).reshape(len(axes), -1) for h in (1e-6, -1e-6))
    slope = torch.tensordot((ahead - behind).sum(1).to(x.dtype) / 2e-6, axes, 1)
    like = M.random_point(dtype=dtype)

    def step(measure, egrad):
        stepper = Langevin(manopt.Product((M,), weights=(3.0,)), 0.5, seed=0, measure=measure)
        return stepper.step(0.01, (x.to(like),), (egrad.to(like),))[0][0]

    expected = step("volume", x - 0.5 * slope)
    close(step("entries", x), expected, 1e-8 if dtype == F64 else 1e-5)
    assert (step("volume", x) - expected).abs().max() > 1e-5


def test_the_term_counts_in_inference_mode():
    stepper, x = Langevin(Positive(2), seed=0, measure="entries"), torch.ones(2)
    with torch.inference_mode():
        found = stepper.step(0.1, x.clone(), 0 * x)[0]
    close(found, Langevin(Positive(2), seed=0, measure="volume").step(0.1, x, -x)[0])


@slow
@pytest.mark.parametrize("M", DIFFERING, ids=short)
def test_a_step_in_the_entries_is_differentiable_or_refused(M):
    stepper, x = Langevin(M, seed=0, measure="entries"), M.random_point(dtype=F64)
    v = M.random_tangent(x)

    def end(t):
        return stepper.step(0.01, M.retract(x, t * v), x, differentiable=True)[0]

    t = torch.tensor(0.01, dtype=F64, requires_grad=True)
    if volume_of(M).smooth:
        assert torch.autograd.gradcheck(end, [t], fast_mode=True)
    else:
        with pytest.raises(NotImplementedError, match="second derivatives of eigenvalues"):
            end(t)


@slow
@pytest.mark.parametrize(
    "M", [Simplex(3), SPD(2), manopt.Lorentz(2), Stiefel(5, 2, B=MASS)], ids=short
)
def test_a_step_in_the_entries_compiles_whole(M, compiler):
    stepper, x = Langevin(M, seed=0, measure="entries"), M.random_point(2, dtype=F64)
    x, state = stepper.step(0.01, x, x)
    step = torch.compile(stepper.step, fullgraph=True, backend="aot_eager")
    close(step(0.01, x, x, state)[0], stepper.step(0.01, x, x, state)[0], 1e-10)


@pytest.mark.parametrize("measure", ["entries", "volume"])
def test_a_stored_stepper_keeps_its_measure(measure):
    stepper = Langevin(SPD(2), measure=measure)
    for twin in (pickle.loads(pickle.dumps(stepper)), Langevin.from_config(stepper.to_config())):
        assert twin.measure == measure
    assert f"measure={measure!r}" in repr(stepper)


def test_a_pickled_optimizer_of_the_rule_that_names_no_measure_means_the_volume():
    weight = torch.nn.Parameter(torch.ones(2))
    group = {"params": [weight], "manifold": Positive()}
    optimizer = manopt.optim.RiemannianOptimizer([group], Langevin, seed=0, measure="volume")
    state = copy.deepcopy(optimizer.__getstate__())
    for options in (state["defaults"], *state["param_groups"], state["_settings"]["recipe"][1]):
        del options["measure"]
    (opened := object.__new__(type(optimizer))).__setstate__(state)
    twin = opened.param_groups[0]["params"][0]
    weight.grad, twin.grad = torch.ones(2), torch.ones(2)
    optimizer.step()
    opened.step()
    same(twin.detach(), weight.detach())


def test_a_stored_state_decides_the_measure_and_without_one_means_the_volume():
    def moved(measure, state=None):
        weight = torch.nn.Parameter(torch.ones(2))
        group = {"params": [weight], "manifold": Positive()}
        optimizer = RiemannianLangevin([group], seed=0, measure=measure)
        optimizer.load_state_dict(state or optimizer.state_dict())
        stored, weight.grad = optimizer.state_dict(), torch.ones(2)
        optimizer.step()
        return weight.detach(), stored

    (in_entries, state), (in_volume, _) = moved("entries"), moved("volume")
    assert (in_entries > in_volume).all()
    same(moved("volume", state)[0], in_entries)
    del state["param_groups"][0]["measure"]
    same(moved("entries", state)[0], in_volume)
    assert "measure" not in state["param_groups"][0]
