"""Running averages keep their constraints: by `manopt.nn.multi_avg_fn`, and torch's own."""

import copy
import math
import pickle

import pytest
import scipy.linalg
import torch
from networks import network, train
from support import F64, MANIFOLDS, SLOW, close, over, same
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn

import manopt
from manopt.nn import check, constrain, multi_avg_fn, orthogonal, unit_norm
from manopt.optim import RiemannianAdam

SINGLE = [m for m in MANIFOLDS if not m._composite]


def holding(value):
    return nn.ParameterDict({"w": nn.Parameter(value.clone())})


def averaging(model, decay=None, **options):
    return AveragedModel(model, multi_avg_fn=multi_avg_fn(model, decay), **options)


def average_of(manifold, points, decay=None):
    model = constrain(holding(points[0]), "w", manifold)
    average = averaging(model, decay)
    for point in points:
        model.w.data.copy_(point)
        average.update_parameters(model)
    return average.module.w.data


@over(SINGLE)
def test_the_average_of_near_points_is_on_the_manifold_at_their_mean_step(manifold):
    x = manifold.random_point(2, dtype=F64)
    steps = [1e-4 * manifold.random_tangent(x) for _ in range(3)]
    average = average_of(manifold, [manifold.retract(x, v) for v in steps])
    assert manifold.contains(average).all()
    close(average, manifold.retract(x, sum(steps) / 3), 2e-7)


@pytest.mark.slow
@pytest.mark.parametrize("manifold", [m for m in SINGLE if m not in SLOW], ids=repr)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_average_of_unrelated_points_is_on_the_manifold(manifold, dtype):
    points = manifold.random_point(3, 4, dtype=torch.float32 if manifold._complex else dtype)
    assert manifold.contains(average_of(manifold, points, 0.5)).all()


@pytest.mark.parametrize("manifold", [manopt.Grassmann(6, 2), manopt.PSDFixedRank(6, 2)], ids=repr)
def test_the_basis_of_a_subspace_does_not_matter(manifold):
    points = manifold.random_point(4, dtype=F64)
    turned = points @ manopt.Orthogonal(2).random_point(4, dtype=F64)
    first, second = (average_of(manifold, own) for own in (points, turned))
    close(first @ first.T, second @ second.T, 1e-10)
    close(average_of(manifold, [points[0], -points[0]]), points[0], 1e-10)


def test_the_factors_of_a_matrix_of_fixed_rank_do_not_matter():
    manifold = manopt.FixedRank(5, 4, 2)
    left, right = (torch.randn(size, 2, dtype=F64) for size in (5, 4))
    points = [manifold.from_factors(left, right), manifold.from_factors(-3 * left, -right)]
    close(manifold.to_dense(average_of(manifold, points)), 2 * left @ right.T, 1e-10)


def test_two_covariances_have_their_geometric_mean():
    a, b = manopt.SPD(3).random_point(2, dtype=F64)
    expected = a @ torch.from_numpy(scipy.linalg.sqrtm(torch.linalg.solve(a, b)))
    close(average_of(manopt.SPD(3), [a, b]), expected.real, 1e-10)


@pytest.mark.parametrize("decay", [None, 0, 0.75, 1])
def test_along_a_hyperbolic_geodesic_the_distances_are_averaged(decay):
    distances = torch.tensor([3.0, -1, 6, 0.5], dtype=F64)
    d = decay
    shares = [0.25] * 4 if d is None else [d**3, d**2 * (1 - d), d * (1 - d), 1 - d]
    mean, axis = distances @ torch.tensor(shares, dtype=F64), torch.tensor([0.6, 0.8], dtype=F64)
    points = (distances / 2).tanh()[:, None] * axis
    close(average_of(manopt.PoincareBall(2), points, decay), (mean / 2).tanh() * axis)


@pytest.mark.parametrize("first", ["curvature", "points"])
@pytest.mark.parametrize("dtype", [F64, torch.float32], ids=["one call", "two calls"])
@pytest.mark.parametrize("model_of", [manopt.PoincareBall, manopt.Lorentz])
def test_a_learned_curvature_is_averaged_with_its_points(first, dtype, model_of):
    def point(distance, c):
        if model_of is manopt.PoincareBall:
            return torch.tensor([math.tanh(distance / 2)], dtype=F64) / c**0.5
        return torch.tensor([math.cosh(distance), math.sinh(distance)], dtype=F64) / c**0.5

    c = manopt.Curvature(dtype=dtype)
    layer = constrain(holding(point(0, 1)), "w", model_of(1, c))
    model = nn.ModuleList([c, layer] if first == "curvature" else [layer, c])
    average = averaging(model)
    for distance, log_c in [(5, -3.0), (4, 2.0), (6, 4.0)]:
        layer.w.data.copy_(point(distance, math.exp(log_c)))
        c.log_c.data.fill_(log_c)
        average.update_parameters(model)
    own = average.module[int(first == "curvature")]
    assert own.w_curvature.log_c.item() == pytest.approx(1)
    close(own.w.data, point(5, math.e), 0, 1e-6)


def test_blocks_are_averaged_one_by_one(device):
    values = [torch.randn(9, 4, dtype=F64, device=device) for _ in range(2)]
    first, second = (orthogonal(holding(a), "w", blocks=3, which=(0, 2), scale=2) for a in values)
    expected = list(((first.w + second.w).data / 2).cpu().chunk(3))
    for i in (0, 2):
        expected[i] = 2 * torch.from_numpy(scipy.linalg.polar(expected[i])[0])
    for where in (None, "cpu"):  # Another model's weights are copies, as another device's are.
        average = averaging(first, device=where)
        average.update_parameters(first)
        average.update_parameters(second)
        close(average.module.w.data.cpu(), torch.cat(expected))


@pytest.mark.parametrize("decay", [None, 0.9])
def test_other_weights_and_buffers_are_averaged_as_by_torch(decay):
    model = nn.Sequential(unit_norm(nn.Linear(3, 3)), nn.Linear(3, 3), nn.BatchNorm1d(3))
    ours = averaging(model, decay, use_buffers=True)
    theirs = AveragedModel(
        model, multi_avg_fn=decay and get_ema_multi_avg_fn(decay), use_buffers=True
    )
    optimizer = RiemannianAdam(model, 0.3)
    for _ in range(4):
        model(torch.randn(5, 3)).sin().sum().backward()
        optimizer.step()
        ours.update_parameters(model)
        theirs.update_parameters(model)
    assert check(ours)["module.0.weight"] < 1e-6
    ours, theirs = (own.module.state_dict() for own in (ours, theirs))
    assert ours["2.num_batches_tracked"] == 4
    for key in ours.keys() - {"2.num_batches_tracked"}:
        close(ours[key], theirs[key], 1e-6)


@pytest.mark.parametrize(
    ("own", "kept"), [(torch.bfloat16, torch.float32), (torch.float32, F64), (F64, torch.float32)]
)
def test_an_average_may_have_another_dtype_than_its_model(own, kept):
    """As under Lightning's "bf16-true", which converts the model after it is copied."""
    if own == torch.bfloat16 and torch.__version__ < "2.13":
        pytest.skip("the AveragedModel of torch 2.10 refuses this pair of dtypes")
    ball = manopt.PoincareBall(2, manopt.Curvature())
    table = constrain(holding(ball.random_point(3)), "w", ball)
    model = nn.ModuleList([orthogonal(nn.Linear(2, 5)), table, nn.BatchNorm1d(2)])
    average = averaging(model, use_buffers=True).to(kept)
    optimizer, history = RiemannianAdam(model.to(own), 0.05), []
    for _ in range(2):
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight)
        optimizer.step()
        average.update_parameters(model)
        history.append({key: a.to(F64, copy=True) for key, a in model.state_dict().items()})
    for key, a in average.module.state_dict().items():
        mean = (history[0][key] + history[1][key]) / 2
        close(a.to(F64), mean, 0.02 if key in ("0.weight", "1.w") else 1e-6)
    assert max(check(average).values()) < 1e-6


def torchs(model, decay=None):
    return AveragedModel(model, multi_avg_fn=decay and get_ema_multi_avg_fn(decay))


def torchs_one_by_one(model, decay=None):
    return AveragedModel(model, avg_fn=decay and get_ema_avg_fn(decay))


every_kind = pytest.mark.parametrize("make", [averaging, torchs, torchs_one_by_one])


@pytest.mark.parametrize("make", [torchs, torchs_one_by_one])
@pytest.mark.parametrize("decay", [None, 0.9])
def test_torchs_averages_are_ours_on_frames_and_spheres(make, decay, device):
    model = network().to(device)
    ours, theirs, optimizer = (
        averaging(model, decay),
        make(model, decay),
        RiemannianAdam(model, 0.1),
    )
    functions = theirs.avg_fn, theirs.multi_avg_fn
    for _ in range(4):
        train(model, optimizer, 1)
        ours.update_parameters(model)
        theirs.update_parameters(model)
    assert len(check(theirs)) == 6
    assert max(check(theirs).values()) < 1e-14
    close(dict(theirs.state_dict()), dict(ours.state_dict()), 1e-7)  # Its shares are float32.
    assert (theirs.avg_fn, theirs.multi_avg_fn) == functions


@pytest.mark.slow
@over(SINGLE)
def test_torchs_average_of_a_run_is_near_ours_on_every_manifold(manifold):
    model = constrain(holding(manifold.random_point(2, dtype=F64)), "w", manifold)
    ours, theirs = averaging(model), torchs(model)
    optimizer = manopt.optim.RiemannianSGD(model, 1e-4)
    for _ in range(3):
        model.w.grad = torch.randn_like(model.w)
        optimizer.step()
        ours.update_parameters(model)
        theirs.update_parameters(model)
    assert manifold.contains(theirs.module.w).all()
    assert (theirs.module.w - ours.module.w).norm() <= 0.01 * (model.w - ours.module.w).norm()


@pytest.mark.parametrize("by_group", [False, True])
def test_torchs_average_scales_the_points_with_their_curvature(by_group):
    c = manopt.Curvature(dtype=F64)
    ball, layer = manopt.PoincareBall(1, c), holding(torch.zeros(1, dtype=F64))
    if by_group:
        RiemannianAdam([{"params": [layer.w], "manifold": ball}])
    else:
        constrain(layer, "w", ball)
    average = torchs(model := nn.ModuleList([layer, c]))
    for radius, log_c in [(0.999, -3.0), (0.997, 5.0)]:
        layer.w.data.fill_(radius * math.exp(-log_c / 2))
        c.log_c.data.fill_(log_c)
        average.update_parameters(model)
    assert average.module[1].log_c.item() == pytest.approx(1)
    assert average.module[0].w.item() == pytest.approx(0.998 * math.exp(-0.5))


@pytest.mark.slow
@every_kind
def test_a_sharded_average(make, process_group):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    first, second = (orthogonal(nn.Linear(3, 4)).bfloat16() for _ in range(2))
    expected = scipy.linalg.polar((first.weight.float() + second.weight).detach())[0]
    average, mesh = make(first), init_device_mesh("cpu", (1,))
    for own in (first, second, average.module):
        fully_shard(own, mesh=mesh)
    average.update_parameters(first)
    average.update_parameters(second)
    close(average.module.weight.full_tensor().float(), torch.from_numpy(expected), 0.02)


@every_kind
@pytest.mark.parametrize(
    ("half", "updates"),
    [(torch.float16, 100), pytest.param(torch.bfloat16, 3000, marks=pytest.mark.slow)],
)
def test_small_updates_add_up_in_half_precision(make, half, updates):
    angle, decay = 0.2, 0.999
    model = unit_norm(nn.Linear(2, 1)).to(half)

    def place(angle, bias):
        model.weight.data.copy_(torch.tensor([math.cos(angle), math.sin(angle)]))
        model.bias.data.fill_(bias)

    place(0.7, 1.0)
    (average := make(model, decay)).update_parameters(model)
    place(0.7 + angle, 1.25)
    for _ in range(updates):
        average.update_parameters(model)
    left, eps = decay**updates, torch.finfo(half).eps
    x, y = average.module.weight[0].tolist()
    assert average.module.weight.dtype == half
    assert math.atan2(y, x) == pytest.approx(0.7 + angle * (1 - left), abs=eps)
    assert average.module.bias.item() == pytest.approx(1.25 - 0.25 * left, abs=eps)
    average.module.bias.data.fill_(-3)  # What the user writes counts.
    average.update_parameters(model)
    assert average.module.bias.item() == pytest.approx(-3, abs=0.02)


@every_kind
def test_an_average_follows_a_constraint_that_is_lifted(make):
    model = unit_norm(nn.Linear(2, 1, bias=False))
    (average := make(model, 0.5)).update_parameters(model)
    expected = (model.weight.data + 3) / 2
    nn.init.constant_(manopt.nn.unconstrain(model).weight, 3)
    average.update_parameters(model)
    close(average.module.weight.data, expected, 1e-6)


@every_kind
def test_updates_in_and_out_of_inference_mode(make):
    model = unit_norm(nn.Linear(2, 1)).bfloat16()
    average = make(model)
    for inference, bias in [(True, 1), (True, 2), (False, 6)]:
        model.bias.data.fill_(bias)
        with torch.inference_mode(inference):
            average.update_parameters(model)
    assert average.module.bias.item() == 3


def test_a_model_with_no_constraint_is_averaged_by_torch_alone():
    network()
    model = nn.Linear(2, 2).bfloat16()
    average, expected = torchs(model, 0.999), model.weight.data.clone()
    for _ in range(9):
        average.update_parameters(model)
        expected.lerp_(model.weight.data, 0.001)
        model.weight.data += 0.1
    same(average.module.weight.data, expected)


def test_masks_stay_masks():
    model = holding(torch.zeros(2))
    model.register_buffer("additive", torch.tensor([0, -math.inf]))
    model.register_buffer("boolean", torch.tensor([True, False]))
    average = averaging(model, use_buffers=True)
    for _ in range(3):
        average.update_parameters(model)
    same([*average.module.buffers()], [*model.buffers()])


@pytest.mark.parametrize("decay", [None, 0.8])
def test_an_average_resumes_from_its_state_and_can_be_trained(decay):
    model = network()
    average, optimizer = averaging(model, decay), RiemannianAdam(model, 0.1)
    for _ in range(2):
        train(model, optimizer, 1)
        average.update_parameters(model)
    fresh = network(seed=1)
    resumed = averaging(fresh, decay)
    resumed.load_state_dict(average.state_dict())
    copies = [copy.deepcopy(average), pickle.loads(pickle.dumps(average))]
    fresh.load_state_dict(train(model, optimizer, 1))
    resumed.update_parameters(fresh)
    for own in (average, *copies):
        own.update_parameters(model)
        same(dict(own.state_dict()), dict(resumed.state_dict()))
    assert max(check(average).values()) < 1e-14
    fresh.load_state_dict(average.module.state_dict())
    train(fresh, RiemannianAdam(fresh), 1)


@every_kind
def test_the_manifold_of_a_group_is_kept(make):
    model = holding(torch.tensor([1.0, 0]))
    RiemannianAdam([{"params": [model.w], "manifold": manopt.Sphere(2)}])
    average = make(model)
    for point in torch.eye(2):
        model.w.data.copy_(point)
        average.update_parameters(model)
    close(average.module.w.data, torch.full((2,), 0.5**0.5), 1e-7)


def test_errors_name_the_cause():
    model = network()
    for decay, error in [(1.5, ValueError), (-0.1, ValueError), ("0.9", TypeError)]:
        with pytest.raises(error, match="decay must be"):
            multi_avg_fn(model, decay)
    with pytest.raises(TypeError, match="model must be"):
        multi_avg_fn(0.99)
    average = AveragedModel(model, multi_avg_fn=multi_avg_fn(model[0]))
    average.update_parameters(model)
    with pytest.raises(ValueError, match="must get the model that AveragedModel averages"):
        average.update_parameters(model)
