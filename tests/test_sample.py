"""How `sample` is called, what it returns, and what it says to a wrong call."""

import io
import math
import pickle
import warnings

import pytest
import torch
from support import F64, close, each

import manopt
from manopt.samplers._mixing import disagreement

SPHERE = manopt.Sphere(3)


def tilted(x):
    return 4 * x[..., 0]


def run(log_density=tilted, manifold=SPHERE, x0=None, num_samples=5, warmup=5, **options):
    x0 = manifold.random_point(4) if x0 is None else x0
    return manopt.sample(log_density, manifold, x0, num_samples, warmup=warmup, **options)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize(
    ("batch", "summed", "expected"),
    [((), 0, (1, 5)), ((2, 3), 0, (6, 5)), ((2, 3), 1, (2, 5, 3)), ((3,), 1, (1, 5, 3))],
)
def test_the_shape_of_the_value_is_the_batch_of_chains(batch, summed, expected, dtype, device):
    def log_density(x):
        return tilted(x).sum(-1) if summed else tilted(x)

    x0 = SPHERE.random_point(*batch, dtype=dtype, device=device)
    kept = x0.clone()
    result = run(log_density, x0=x0)
    assert result.samples.shape == (*expected, 3)
    assert (result.samples.dtype, result.samples.device) == (dtype, x0.device)
    assert result.acceptance.shape == result.divergences.shape == expected[:1]
    assert torch.equal(result.x, result.samples[:, -1].reshape(x0.shape))
    assert torch.equal(x0, kept)
    close(result.log_density.to(dtype), log_density(result.samples), 1e-6)


def test_a_product_gives_samples_like_its_points():
    manifold = manopt.Product({"u": SPHERE, "rest": manopt.Product((manopt.Positive(),))})
    result = run(lambda x: tilted(x["u"]) - x["rest"][0].log() ** 2, manifold, measure="volume")
    assert each(lambda a: tuple(a.shape), result.samples) == {"u": (4, 5, 3), "rest": ((4, 5),)}
    assert manifold.contains(result.samples).all()


def test_a_generator_is_the_only_source_of_randomness():
    manifold = manopt.Orthogonal(2)
    x0, before = manifold.random_point(4), torch.get_rng_state()
    a, b, c = (run(lambda x: x[..., 0, 0], manifold, x0, generator=seeded(s)) for s in (1, 1, 2))
    assert torch.equal(a.samples, b.samples)
    assert not torch.equal(a.samples, c.samples)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_constant_in_the_density_and_the_mode_of_autograd_change_nothing():
    x0, weight = SPHERE.random_point(4, dtype=F64), torch.tensor(4.0, requires_grad=True)
    expected = run(x0=x0, generator=seeded(0)).samples
    with torch.inference_mode():
        got = run(lambda x: weight * x[..., 0] + 1e3, x0=x0.clone(), generator=seeded(0)).samples
    close(got, expected, 1e-6)
    assert weight.grad is None


def test_a_start_that_is_off_by_rounding_moves():
    frames = manopt.Stiefel(4, 2)
    x0 = frames.random_point(4) * (1 + 1e-5)
    assert run(lambda x: x[..., 0, 0], frames, x0).divergences.sum() == 0


def test_a_constant_density_is_uniform():
    result = run(lambda x: torch.zeros(len(x)), x0=torch.eye(3)[[0] * 500], warmup=10)
    close(result.samples.square().mean((0, 1)), torch.full((3,), 1 / 3), 0.04)


@pytest.mark.slow
@pytest.mark.parametrize("target", [0.6, 0.95])
def test_warm_up_finds_the_step_for_the_acceptance(target):
    x0 = torch.zeros(50, 20, dtype=F64)
    space = manopt.Euclidean(20)
    result = run(lambda x: -1e8 * (x**2).sum(-1), space, x0, 100, 300, target_acceptance=target)
    assert result.acceptance.mean().item() == pytest.approx(target, abs=0.05)
    assert result.message == ""


@pytest.mark.slow
def test_the_advice_on_divergences_helps():
    def funnel(x):
        height, rest = x[..., 0], x[..., 1:]
        return -(height**2) / 8 - rest.square().sum(-1) / height.exp() / 2 - height

    x0, space = torch.zeros(50, 3, dtype=F64), manopt.Euclidean(3)
    rough, fine = (run(funnel, space, x0, 100, 100, target_acceptance=a) for a in (0.6, 0.97))
    assert "raise target_acceptance" in repr(rough)
    assert fine.divergences.sum() < rough.divergences.sum() / 5


def test_a_divergent_trajectory_leaves_its_chain_in_place(either_path):
    """The second chain's density is NaN away from its start; the first is not disturbed."""
    x0 = torch.eye(3)[:2]

    def log_density(x):
        return tilted(x).where(torch.tensor([True, False]) | (x[..., 1] == 1), math.nan)

    result = run(log_density, x0=x0, warmup=0)
    assert result.divergences.tolist() == [0, 5]
    assert result.acceptance[0] > 0 == result.acceptance[1]
    assert torch.equal(result.samples[1], x0[1].expand(5, 3))
    assert "NaN or +inf, or left the range of the dtype: 5" in result.message


@pytest.mark.slow
@pytest.mark.parametrize("beyond", [math.nan, math.inf, -math.inf])
def test_only_minus_infinity_is_an_edge_of_the_support(beyond):
    result = run(lambda x: (-x * x / 2).where(x < 1, beyond), manopt.Euclidean(), torch.zeros(50))
    assert result.divergences.any()
    assert ("cut off" in result.message) == (beyond != -math.inf)


@pytest.mark.slow
def test_mass_beyond_the_range_of_the_dtype_is_reported():
    """This gamma law has an eighth of its mass below the least float32, and 4e-7 in float64."""
    for dtype in (torch.float32, F64):
        x0 = torch.ones(50, 1, dtype=dtype)
        result = run(
            lambda x: (-0.98 * x.log() - x).sum(-1),
            manopt.Positive(1),
            x0,
            20,
            30,
            measure="entries",
        )
        assert ("cut off" in result.message) == (dtype != F64)


def test_chains_in_modes_of_different_heights_are_reported():
    def log_density(x):
        return torch.logaddexp(-((x - 50) ** 2), -((x + 50) ** 2) - 10)

    apart, together = torch.tensor([[50.0, 50, -50, -50], [50, 50, 50, 50]])
    assert "several modes" in run(log_density, manopt.Euclidean(), apart, 40, 20).message
    assert run(log_density, manopt.Euclidean(), together, 40, 20).message == ""


def beyond_a_gap(x):
    return torch.where(x.abs() > 4, -4 * (x.abs() - 4) ** 2, -math.inf)


def on_an_axis(x):
    return 30 * x[..., 0] ** 2


def test_chains_in_modes_of_one_height_are_reported():
    apart = torch.tensor([[1.0, 0, 0], [-1, 0, 0]]).repeat(2, 1)
    assert "have not mixed" in run(on_an_axis, SPHERE, apart, 40, 20).message
    assert run(on_an_axis, SPHERE, apart.abs(), 40, 20).message == ""


@pytest.mark.slow
def test_the_factor_whose_support_has_a_gap_is_named():
    M = manopt.Product({"a": SPHERE, "b": manopt.Euclidean()})
    x0 = {"a": SPHERE.random_point(4), "b": torch.tensor([4.5, 4.2, 4.3, -4.4])}
    message = run(lambda x: tilted(x["a"]) + beyond_a_gap(x["b"]), M, x0, 100, 50).message
    assert "draws of x['b'] differ" in message


def test_chains_that_differ_only_in_their_determinants_disagree():
    M = manopt.Orthogonal(6)
    draws = M.random_point(4, 100)
    assert not disagreement(M, draws, disconnected=True)
    draws[..., 0] *= (draws.det() * torch.tensor([[1.0], [1], [-1], [-1]])).unsqueeze(-1)
    assert disagreement(M, draws, disconnected=True) > 10


def test_chains_at_mirror_images_disagree_and_at_rotated_shapes_do_not():
    M = manopt.KendallShape(4, 2)
    draws = M.project(M.random_point() + 0.01 * torch.randn(4, 100, 4, 2))
    turns = manopt.SpecialOrthogonal(2).random_point(4, 1)
    assert not disagreement(M, draws @ turns, disconnected=False)
    draws[:2, ..., 0] *= -1
    assert disagreement(M, draws, disconnected=False) > 2


@pytest.mark.slow
@pytest.mark.parametrize("manifold", [manopt.Grassmann(3, 1), manopt.Flag(3, (1, 2, 3))], ids=repr)
def test_chains_are_compared_as_points_and_not_as_matrices(manifold):
    axes = torch.eye(3)[:, : manifold.shape[1]]
    signs = torch.stack([axes, -axes] * 2)
    result = run(lambda x: 30 * (axes * x).square().sum((-2, -1)), manifold, signs, 60, 30)
    assert result.message == ""
    lines = torch.stack([axes, axes.roll(1, 0)] * 2)
    result = run(lambda x: 50 * x.pow(4).sum((-2, -1)), manifold, lines, 60, 30)
    assert "have not mixed" in result.message


@pytest.mark.slow
def test_chance_among_many_entries_is_not_reported():
    M = manopt.Euclidean(2000)
    result = run(lambda x: -x.square().sum(-1) / 2, M, M.random_point(2), 20, 100)
    assert "have not mixed" not in result.message


def test_max_steps_bounds_the_gradients():
    assert run(max_steps=1).steps == 1


def test_a_progress_bar(capsys):
    run()
    assert capsys.readouterr().err == ""
    run(progress=True)
    assert "10/10" in capsys.readouterr().err


def test_an_interrupt_carries_the_draws_so_far():
    calls, x0 = iter(range(30)), SPHERE.random_point(4)

    def log_density(x):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return tilted(x)

    with pytest.raises(KeyboardInterrupt) as caught:
        run(log_density, x0=x0, num_samples=100, warmup=0, generator=seeded(0))
    got = caught.value.result.samples
    assert 0 < got.shape[1] < 100
    expected = run(x0=x0, num_samples=got.shape[1], warmup=0, generator=seeded(0))
    assert torch.equal(got, expected.samples)


def test_a_result_can_be_stored():
    result = run()
    torch.save(result, file := io.BytesIO())
    with torch.serialization.safe_globals([manopt.samplers.SampleResult]):
        loaded = torch.load(io.BytesIO(file.getvalue()))
    for copy in (loaded, pickle.loads(pickle.dumps(result))):
        assert torch.equal(copy.samples, result.samples)
        assert repr(copy) == repr(result)


@pytest.mark.slow
def test_arviz_reads_the_samples_as_they_are():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # It announces its next version.
        import arviz

    manifold = manopt.Product({"u": SPHERE, "r": manopt.SpecialOrthogonal(2)})
    samples = run(lambda x: tilted(x["u"]), manifold, num_samples=300, warmup=100).samples
    table = arviz.summary(samples, round_to="none")
    assert table.loc["u[0]", "mean"] == pytest.approx(samples["u"][..., 0].mean().item(), abs=1e-5)
    assert len(table) == 3 + 4
    assert table["r_hat"].max() < 1.03
    assert table["ess_bulk"].min() > 200
    posterior = arviz.convert_to_dataset(samples["u"])
    assert (posterior.sizes["chain"], posterior.sizes["draw"]) == (4, 300)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"log_density": 3}, TypeError, "log_density must be callable, got int"),
        ({"manifold": "sphere", "x0": [1.0]}, TypeError, "manifold must be a Manifold"),
        ({"method": "nuts"}, ValueError, "method must be .*hmc.*nuts"),
        ({"measure": "lebesgue"}, ValueError, "measure must be .*entries.*volume"),
        ({"num_samples": 0}, ValueError, "num_samples"),
        ({"num_samples": 2.5}, TypeError, "num_samples"),
        ({"warmup": -1}, ValueError, "warmup"),
        ({"target_acceptance": 0}, ValueError, "target_acceptance"),
        ({"target_acceptance": 1}, ValueError, "target_acceptance"),
        ({"max_steps": 0}, ValueError, "max_steps"),
        ({"progress": "yes"}, ValueError, "progress"),
        ({"generator": 0}, TypeError, "generator must be a torch.Generator"),
        ({"x0": torch.ones(3)}, ValueError, "x0 is not on Sphere"),
        ({"x0": torch.ones(4)}, ValueError, "x0 must have shape"),
        ({"x0": torch.ones(0, 3)}, ValueError, "at least one chain"),
        ({"x0": torch.eye(3).half()}, TypeError, "x0 must be float32 or float64"),
        ({"log_density": lambda x: 1.0}, TypeError, "must return a float32 or float64 tensor"),
        ({"log_density": lambda x: x}, ValueError, "one value a chain"),
        ({"log_density": lambda x: x[:, :1]}, ValueError, "one value a chain"),
        ({"log_density": lambda x: tilted(x) - math.inf}, ValueError, "-inf at x0 in chain 0"),
        ({"log_density": lambda x: (0 * x[:, 0]).sqrt()}, ValueError, "gradient of log_density"),
        ({"log_density": lambda x: tilted(x).detach()}, ValueError, "autograd finds no gradient"),
        ({"log_density": lambda x: tilted(x) + torch.rand(4)}, ValueError, "two calls differed"),
        ({"log_density": lambda x: tilted(x) + x.sum()}, ValueError, "its own chain's point"),
        ({"log_density": lambda x: tilted(x) + 1e8}, ValueError, "large constant"),
    ],
)
def test_a_wrong_call_is_explained(arguments, error, message):
    with pytest.raises(error, match=message):
        run(**arguments)
