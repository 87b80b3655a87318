"""The SPD layers: values, precision, modules' conventions and errors."""

import copy
import io
import math
import pickle
import random

import geoopt.linalg
import pytest
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyriemann.geometry.geodesic import geodesic_riemann
from pyriemann.geometry.mean import mean_riemann
from support import F64, close
from test_examples import example, figures  # noqa: F401
from torch import nn

import manopt
from manopt.nn import BiMap, LogEig, ReEig, SPDBatchNorm

HALF = [torch.bfloat16, torch.float16]


def with_spectrum(values, *batch):
    values = torch.as_tensor(values, dtype=F64)
    q = torch.linalg.qr(torch.randn(*batch, len(values), len(values), dtype=F64))[0]
    x = q * values @ q.mT
    return (x + x.mT) / 2


def covariances(*batch, n=5, samples=12):
    a = torch.randn(*batch, n, samples, dtype=F64)
    return a @ a.mT / samples


def network(**options):
    layers = ReEig(1e-3), BiMap(5, 3, **options), SPDBatchNorm(3, **options), ReEig(0.5), LogEig()
    return nn.Sequential(*layers)


def near(a, b, tol):
    b = torch.as_tensor(b, dtype=F64)
    assert a.shape == b.shape
    assert (a.double() - b).norm() <= tol * b.norm()


def passes(model, x):
    """The output, then the gradients of a fixed linear cost, then the buffers."""
    x = x.clone().requires_grad_()
    y = model(x)
    cost = (y * torch.arange(y.numel(), device=y.device).reshape(y.shape).cos()).sum()
    return [y, *torch.autograd.grad(cost, [x, *model.parameters()]), *model.buffers()]


def test_values_are_those_of_geoopt_and_scipy():
    x, layer = covariances(4), BiMap(5, 3, dtype=F64)
    close(layer(x), torch.einsum("ia,nij,jb->nab", layer.weight, x, layer.weight))
    close(layer.weight.T @ layer.weight, torch.eye(3, dtype=F64))
    close(ReEig(0.7)(x), geoopt.linalg.sym_funcm(x, lambda a: a.clamp_min(0.7)))
    close(ReEig(0.7)(-x), 0.7 * torch.eye(5, dtype=F64).expand_as(x))
    assert torch.equal(ReEig(1e-6)(x.float()), x.float())
    close(LogEig()(x), geoopt.linalg.sym_logm(x))
    near(LogEig()(x[0]), scipy.linalg.logm(x[0].numpy()), 1e-12)


@pytest.mark.parametrize("momentum", [0.3, None])
def test_batch_norm_follows_pyriemann(momentum):
    layer, running = SPDBatchNorm(5, momentum=momentum, dtype=F64), torch.eye(5).double().numpy()
    layer.bias.data = covariances()

    def moved(x, mean):
        change = geoopt.linalg.sym_sqrtm(layer.bias) @ geoopt.linalg.sym_inv_sqrtm1(mean)
        return change @ x @ change.T

    for k in (1, 2):
        x = k * covariances(2, 3)
        mean = mean_riemann(x.flatten(0, 1).numpy(), tol=1e-12, maxiter=200)
        near(layer(x), moved(x, torch.tensor(mean)), 1e-10)
        running = mean if k == 1 else geodesic_riemann(running, mean, momentum or 1 / k)
        near(layer.running_mean, running, 1e-10)
    near(layer.eval()(x[0, 0]), moved(x[0, 0], torch.tensor(running)), 1e-10)
    near(layer.running_mean, running, 1e-10)
    assert layer.num_batches_tracked == 2


def test_batch_norm_without_state():
    layer, x = SPDBatchNorm(5, affine=False, track_running_stats=False).eval(), covariances(6)
    assert not layer.state_dict()
    assert LogEig()(layer(x)).mean(0).norm() < 1e-11


@pytest.mark.slow
@settings(max_examples=20)
@given(
    st.integers(0, 999), st.integers(1, 7), st.integers(2, 9), st.integers(-25, 25), st.booleans()
)
def test_the_mean_of_the_output_is_the_bias_in_any_basis(seed, n, count, power, single):
    torch.manual_seed(seed)
    layer = SPDBatchNorm(n, dtype=F64)
    layer.bias.data = covariances(n=n, samples=20)
    change = with_spectrum(torch.logspace(0, 1, n))
    x = change @ with_spectrum(torch.logspace(0, seed % 5, n), count) @ change * 10.0**power
    y = layer(x.float() if single else x)
    near(manopt.SPD(n).frechet_mean(y.double()), layer.bias.detach(), 1e-4 if single else 1e-9)


@pytest.mark.slow
def test_a_batch_too_spread_for_newton_gets_a_line_search(monkeypatch):
    calls, search = [], manopt.SPD.frechet_mean
    monkeypatch.setattr(
        manopt.SPD, "frechet_mean", lambda *a, **k: calls.append(1) or search(*a, **k)
    )
    x = with_spectrum([1, 1e-5, 1e-11], 3) * torch.tensor([1e-9, 1, 1e9])[:, None, None]
    assert LogEig()(SPDBatchNorm(3)(x)).mean(0).norm() < 1e-4
    assert calls


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_float32_at_any_scale_is_as_good_as_its_input(scale):
    x = (scale * with_spectrum(torch.logspace(0, -6, 5), 4)).float()
    for layer in LogEig(), ReEig(1e-3 * scale), BiMap(5, 4), SPDBatchNorm(5):
        exact = passes(copy.deepcopy(layer).double(), x.double())
        for got, expected in zip(passes(layer, x), exact, strict=True):
            near(got, expected, 1e-4)


@pytest.mark.parametrize("dtype", [F64, torch.float32, *HALF])
def test_reeig_makes_what_logeig_takes(dtype):
    x = covariances(10, n=8, samples=3)
    x[:5, 0], x[:5, :, 0], x[9] = 0, 0, 0
    for scale in (1e-3, 1, 1e3) if dtype == torch.float16 else (1e-30, 1, 1e6, 1e30):
        given, layer = (scale * x).to(dtype), ReEig(min(1e-4, scale / 2))
        y = layer(given)
        assert y.dtype == dtype
        near(y, layer(given.double()), 10 * torch.finfo(dtype).eps)
        assert torch.linalg.eigvalsh(y.double()).min() > layer.floor / 2
        assert LogEig()(y).isfinite().all()
    near(
        LogEig()(ReEig()(torch.tensor([[1e6, 0], [0, 0]]))).diagonal().exp().log10(), [6, -4], 1e-6
    )


@pytest.mark.parametrize("dtype", [F64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(4))
def test_a_floor_above_the_data_is_refused(seed, dtype, either_path):
    rng = random.Random(seed)
    n, floor = rng.randint(1, 6), 10 ** rng.uniform(-6, 6)
    x = covariances(7, n=n, samples=rng.randint(1, 9))
    x = x / torch.linalg.matrix_norm(x, 2, keepdim=True) * floor
    quiet, loud = (x * 10 ** rng.uniform(-22, -0.1)).to(dtype), (2 * x).to(dtype)
    layer, flat = ReEig(floor), floor * torch.eye(n, dtype=F64)
    for bad in quiet, quiet[0], torch.cat([loud[:2], quiet]), torch.cat([0 * loud, quiet[:1]]):
        with pytest.raises(ValueError, match="every eigenvalue below.*rescale.*give ReEig a floor"):
            layer(bad)
    near(layer(torch.cat([quiet[:2], loud]))[0], flat, 8 * torch.finfo(dtype).eps)
    again = nn.Sequential(layer, BiMap(n, n, dtype=dtype), layer)
    near(again(0 * loud)[0], flat, 8 * torch.finfo(dtype).eps)


def test_padding_and_one_quiet_sample_pass_the_floor():
    layer, x, eye = ReEig(), covariances(2, n=3), torch.eye(3, dtype=F64)
    padding = 1e-6 * eye.expand(5, 3, 3)
    close(layer(torch.cat([padding, x]))[0], 1e-4 * eye)
    quiet = 1e-5 * x / x.abs().sum()
    close(layer.eval()(quiet[0]), 1e-4 * eye)
    for bad in (padding, quiet, 1e-10 * x[0]):
        with pytest.raises(ValueError, match="every eigenvalue below"):
            layer(bad)


@pytest.mark.slow
def test_the_floor_is_judged_by_the_whole_batch_in_a_graph_and_under_vmap(compiler):
    layer, x = ReEig(), covariances(4)
    x[0] *= 1e-10
    for call in (
        torch.vmap(layer),
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
        torch.export.export(layer, (x,)).module(),
    ):
        close(call(x), layer(x))
        with pytest.raises(ValueError, match="every eigenvalue below"):
            call(1e-10 * x)


@pytest.mark.parametrize("dtype", [F64, torch.float32])
@pytest.mark.parametrize("seed", range(3))
def test_evaluation_is_as_training_in_any_units(seed, dtype):
    rng = random.Random(seed)
    units = 10 ** (rng.uniform(-12, 12) + torch.randn(3, dtype=F64))
    x = (covariances(6, n=3) * units * units[:, None]).to(dtype)
    layer = SPDBatchNorm(3, momentum=rng.choice([0.1, 0.01]), dtype=dtype)
    for _ in range(rng.randint(1, 10)):
        y = layer(x).detach()
    near(layer.eval()(x), y, 1e-5)


def test_a_mean_that_single_precision_cannot_hold_is_refused():
    root, layer = with_spectrum(torch.logspace(0, -5, 5)), SPDBatchNorm(5)
    x = root @ covariances(6) @ root
    with pytest.raises(ValueError, match=r"small eigenvalues.*double\(\)"):
        layer(x)
    y = layer.double()(x).detach()
    near(layer.eval()(x), y, 1e-5)


def test_no_momentum_leaves_the_running_mean():
    layer = SPDBatchNorm(5, momentum=0)
    layer(covariances(4))
    close(layer.running_mean, torch.eye(5), 1e-7)


@pytest.mark.parametrize("half", HALF)
@pytest.mark.parametrize("momentum", [0.001, None])
@pytest.mark.parametrize("way", ["made", "cast", "assigned"])
def test_half_precision_loses_no_update_of_the_running_mean(half, momentum, way):
    layer = SPDBatchNorm(2, momentum=momentum, dtype=half if way == "made" else None)
    layer = layer.to(half) if way == "cast" else layer
    eye = torch.eye(2, dtype=half)
    state = {"bias": eye, "running_mean": 2.25 * eye, "num_batches_tracked": torch.tensor(999)}
    layer.load_state_dict(state, assign=way == "assigned")
    for _ in range(5):
        assert layer(3 * eye.expand(2, 2, 2)).dtype == half
    left = 0.999**5 if momentum else 999 / 1004
    near(layer.running_mean, 3 * 0.75**left * eye.double(), 1e-6)
    twin = SPDBatchNorm(2).to(half)
    twin.load_state_dict(layer.to(half).state_dict())
    near(twin.running_mean, 3 * 0.75**left * eye.double(), 1e-6)


def test_bimap_keeps_an_ill_conditioned_matrix_definite(either_path):
    units = torch.logspace(3, 0, 8)
    x = ReEig()(covariances(20, n=8, samples=2).float() * units * units[:, None])
    layer = BiMap(8, 6)
    assert torch.linalg.eigvalsh((layer.weight.T @ x @ layer.weight).double()).min() < 0
    assert torch.linalg.eigvalsh(layer(x).double()).min() > 0
    near(layer(x), layer(x.double()), 1e-6)


def test_well_conditioned_matrices_take_the_short_cuts(monkeypatch):
    monkeypatch.setattr("manopt.nn._spd.widen", None)
    monkeypatch.setattr("manopt.nn._spd.spectrum", None)
    x, layer = covariances(4).float(), BiMap(5, 3)
    near(ReEig()(layer(x)), layer.weight.T @ x @ layer.weight, 1e-6)


@pytest.mark.parametrize("half", HALF)
def test_autocast_changes_nothing(half, device):
    model, x = network(device=device), covariances(6).to(device, half)
    expected = passes(copy.deepcopy(model), x.float())
    with torch.autocast(device.type, half):
        assert model[:2](x).dtype == torch.float32
        for a, b in zip(passes(model, x.float()), expected, strict=True):
            near(a, b, 1e-4)


@pytest.mark.parametrize("half", HALF)
def test_a_model_in_half_precision(half):
    model, x = network(dtype=half), covariances(6).to(half)
    expected = passes(copy.deepcopy(model).double(), x.double())
    for a, b in zip(passes(model, x)[:-1], expected, strict=False):
        assert a.dtype == (torch.float32 if a is model[2].running_mean else half)
        near(a, b, 20 * torch.finfo(half).eps)


def test_batch_axes():
    model, x = network(dtype=F64), covariances(2, 1, 3)
    close(model(x).flatten(0, 2), model(x.flatten(0, 2)))
    assert model(x[:0]).shape == (0, 1, 3, 3, 3)
    assert model[2].num_batches_tracked == 2
    close(model.eval()(x)[1, 0, 2], model(x[1, 0, 2]))
    close(torch.vmap(model)(x), model(x))
    layer = SPDBatchNorm(5, track_running_stats=False)
    close(torch.vmap(layer)(x), torch.stack([layer(part) for part in x]))


@pytest.mark.slow
def test_the_meta_device():
    with torch.device("meta"):
        model = network()
    assert [a.shape[-1] for a in passes(model, torch.empty(4, 5, 5, device="meta"))[:4]] == [
        3,
        5,
        3,
        3,
    ]
    model.to_empty(device="cpu")
    for layer in model[1:3]:
        layer.reset_parameters()
    assert manopt.nn.check(model) == pytest.approx({"1.weight": 0, "2.bias": 0}, abs=1e-6)
    close(model[2].running_mean, torch.eye(3))


def test_copies_keep_values_and_constraints():
    model, x = network(), covariances(6).float()
    model(x)
    torch.save(model.eval().state_dict(), file := io.BytesIO())
    assert list(model.state_dict()) == [
        "1.weight",
        "2.bias",
        "2.running_mean",
        "2.num_batches_tracked",
    ]
    loaded = network().eval()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for twin in loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(twin(x), model(x))
        assert list(manopt.nn.check(twin.double())) == ["1.weight", "2.bias"]
        near(twin(x.double()), model(x), 1e-5)


def test_training_keeps_the_constraints(either_path):
    model, x = network(), covariances(8, samples=3).float()
    optimizer, losses = manopt.optim.RiemannianAdam(model, lr=0.1), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append((model(x) - torch.eye(3)).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]
    assert max(manopt.nn.check(model).values()) < 1e-5


@pytest.mark.slow
def test_compiled_under_autocast(compiler):
    model = network()[1:]
    model[1].momentum = None
    twin = torch.compile(copy.deepcopy(model), fullgraph=True, backend="aot_eager")
    x = covariances(6).float()
    for training in (True, True, False):
        with torch.autocast("cpu"):
            got = passes(twin.train(training), x)
        for a, b in zip(got, passes(model.train(training), x), strict=True):
            near(a, b, 1e-4)
    with torch.autocast("cpu"), pytest.raises(ValueError, match=r"input\[0\].*definite"):
        passes(twin.train(), -x)
    assert list(twin.buffers())[1] == 2


@pytest.mark.parametrize("layer", [LogEig(), SPDBatchNorm(5), SPDBatchNorm(5).eval()])
def test_bad_matrices_are_named_with_their_cure(layer):
    x, before = covariances(2, 3), copy.deepcopy(layer.state_dict())
    for bad, message in [
        (-x[0, 0], "positive definite.*ReEig"),
        (torch.ones(5, 5), "positive definite.*ReEig"),
        (torch.zeros(5, 5), "positive definite.*ReEig"),
        (torch.ones(5, 5).tril(), r"symmetric.*x\.mT"),
        (x[0, 0] * math.nan, "finite"),
    ]:
        x[1, 2] = bad
        with pytest.raises(ValueError, match=rf"input\[1, 2\] of \w+ must be {message}"):
            layer(x)
    assert all(torch.equal(value, before[key]) for key, value in layer.state_dict().items())


@pytest.mark.slow
def test_bad_matrices_raise_under_transforms():
    for transform in torch.vmap, torch.func.jacrev, torch.func.jacfwd:
        with pytest.raises(ValueError, match="positive definite"):
            transform(LogEig())(-covariances(2))


def test_bad_state_is_named_with_its_cure():
    layer, x = SPDBatchNorm(5), covariances(3)
    layer.bias.data.neg_()
    with pytest.raises(ValueError, match=r"bias.*manopt\.optim"):
        layer(x)
    layer.reset_parameters()
    for scale in (1e60, 1e-60):
        with pytest.raises(ValueError, match="overflow, underflow"):
            layer.half()(scale * x)
    assert layer.num_batches_tracked == 0
    layer(x)
    layer.running_mean.zero_()
    for training in (True, False):
        with pytest.raises(ValueError, match="reset_running_stats"):
            layer.train(training)(x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: BiMap(3, 4), ValueError, "n_out must be at most"),
        (lambda: BiMap(3.0, 2), TypeError, "n_in"),
        (lambda: BiMap(3, 2, dtype=torch.long), ValueError, "dtype"),
        (lambda: ReEig(0), ValueError, "floor"),
        (lambda: SPDBatchNorm(3, momentum=2), ValueError, "momentum"),
        (lambda: BiMap(3, 2)(torch.eye(4)), ValueError, r"\(\.\.\., 3, 3\)"),
        (lambda: LogEig()(torch.ones(3)), ValueError, r"\(\.\.\., n, n\)"),
        (lambda: ReEig()(torch.eye(3).long()), TypeError, "floating-point"),
        (lambda: ReEig()(torch.eye(3).numpy()), TypeError, "tensor"),
        (lambda: SPDBatchNorm(3)(torch.eye(3)[None]), ValueError, "more than one.*eval"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
def test_the_example(example):  # noqa: F811
    output = example("spd_classifier")
    assert [accuracy > 0.85 for accuracy in figures(output, "test accuracy")] == [True] * 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_trace_is_refused_and_an_export_serves_other_inputs():
    layers = [ReEig(0.5), BiMap(3, 2), SPDBatchNorm(2), LogEig()]
    batch = torch.eye(3).repeat(2, 1, 1)
    for layer, size in zip(layers, (3, 3, 2, 2), strict=True):
        with pytest.raises(NotImplementedError, match="torch.export"):
            torch.jit.trace(layer, batch[:, :size, :size])
    model = torch.nn.Sequential(*layers).eval()
    singular = torch.diag_embed(torch.tensor([[2.0, 0, 0], [0, 0.1, 3]]))
    close(torch.export.export(model, (batch,)).module()(singular), model(singular), 1e-5)


def test_update_bn_finds_the_mean_anew():
    batches, layer = covariances(2, 6), SPDBatchNorm(5, dtype=F64)
    layer(100 * covariances(6))
    torch.optim.swa_utils.update_bn(batches, nn.Sequential(layer).eval())
    means = [mean_riemann(batch.numpy(), tol=1e-12) for batch in batches]
    close(layer.running_mean, torch.from_numpy(geodesic_riemann(*means, 0.5)), 1e-8)
    assert (layer.momentum, layer.training, layer.num_batches_tracked) == (0.1, False, 2)
    frozen, layer.track_running_stats = layer.running_mean.clone(), False
    torch.optim.swa_utils.update_bn(3 * batches, layer)
    close(layer.running_mean, frozen, 0)


def test_no_layer_of_torchs_takes_the_place_of_the_normalisation():
    model = network()
    with pytest.raises(AttributeError, match="convert_sync_batchnorm only the other parts"):
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[2]) is SPDBatchNorm


def test_torch_func_drops_the_running_mean():
    x, layer = covariances(2, 4), SPDBatchNorm(5, dtype=F64)
    expected = torch.stack([layer(batch) for batch in x])
    close(torch.vmap(torch.func.replace_all_batch_norm_modules_(layer))(x), expected, 1e-10)
