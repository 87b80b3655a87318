"""`orthogonal` on blocks of a fused weight, and on a batch of matrices."""

import copy
import functools
import io
import itertools
import math
import pickle

import pytest
import scipy.linalg
import torch
from rules import Averaged, InPlace
from support import F64, close, same
from torch import nn

import manopt
from manopt._kernels import Kernel
from manopt._records import recorded
from manopt.nn import check, clip_grad_norm_, orthogonal, project_, unconstrain
from manopt.optim import RiemannianAdam, RiemannianOptimizer, RiemannianRMSprop, RiemannianSGD

pytestmark = pytest.mark.filterwarnings("ignore:weight_decay is left out")

OPTIMIZERS = {
    "adam": functools.partial(RiemannianAdam, lr=0.05, weight_decay=0.1, amsgrad=True),
    "element": functools.partial(RiemannianAdam, lr=0.05, second_moment="element"),
    "adamw": functools.partial(manopt.optim.RiemannianAdamW, lr=0.05, weight_decay=0.1),
    "sgd": functools.partial(RiemannianSGD, lr=0.05, momentum=0.9, weight_decay=0.1),
    "rmsprop": functools.partial(RiemannianRMSprop, lr=0.01, momentum=0.5, centered=True),
    "own": functools.partial(RiemannianOptimizer, rule=InPlace, lr=0.05),
    "declared": functools.partial(RiemannianOptimizer, rule=Averaged, lr=0.05),
    "muon": functools.partial(manopt.optim.RiemannianMuon, lr=0.05),
}
LAYOUTS = {
    "q and k": ((12, 4), {"blocks": 3, "which": (0, 1)}),
    "side by side": ((4, 9), {"blocks": 3, "dim": 1}),
    "heads": ((6, 5), {"blocks": 3}),
    "square, side by side": ((4, 12), {"blocks": 3, "which": (0, 1), "dim": -1}),
    "wide, side by side": ((2, 9), {"blocks": 3, "which": (0, 2), "dim": 1, "scale": 2}),
    "large, side by side": ((70, 96), {"blocks": 2, "dim": 1}),
    "input channels": ((3, 4, 2), {"blocks": 2, "dim": 1}),
    "batch, side by side": ((2, 3, 6), {"batch_dims": 1, "blocks": 3, "which": (1, 2), "dim": 2}),
    "tall": ((10, 2), {"blocks": 2, "scale": 1.5}),
    "rows": ((3, 4), {"blocks": 3}),
    "ends": ((9, 2, 2), {"blocks": 3, "which": (2, 0), "scale": 0.5}),
    "middle": ((9, 2), {"blocks": 3, "which": [1]}),
    "batch": ((2, 3, 5), {"batch_dims": 1}),
    "batch of tall": ((2, 2, 5, 3), {"batch_dims": 2}),
    "batch of blocks": ((2, 4, 3, 2), {"batch_dims": 1, "blocks": 2}),
    "batch with free": ((2, 4, 3), {"batch_dims": 1, "blocks": 2, "which": (1,)}),
}


def cases(table, quick=1):
    slow = [[pytest.mark.slow] * (i >= quick) for i in range(len(table))]
    return [pytest.param(table[k], id=k, marks=m) for k, m in zip(table, slow, strict=True)]


def pieces(a, blocks=1, which=None, dim=None, batch_dims=0, scale=1.0):
    """Each matrix of `a`, and whether it is constrained."""
    axis = 0 if dim is None else dim % a.ndim - batch_dims
    return [
        (block, which is None or i in which)
        for index in itertools.product(*map(range, a.shape[:batch_dims]))
        for i, block in enumerate(a[index].chunk(blocks, axis))
    ]


def holding(value):
    return nn.ParameterDict({"w": nn.Parameter(value.clone())})


def fused(layout, count=1, dtype=F64, device=None):
    shape, options = layout
    starts = [torch.randn(shape, dtype=dtype, device=device) for _ in range(count)]
    return nn.ModuleList(orthogonal(holding(start), "w", **options) for start in starts)


def apart(model, options):
    """The same weights, with each matrix a parameter of its own."""
    return nn.ModuleList(
        orthogonal(holding(a), "w", scale=options.get("scale", 1.0)) if bound else holding(a)
        for layer in model
        for a, bound in pieces(layer.w.data, **options)
    )


def train(model, optimizer, steps=3):
    for _ in range(steps):
        for weight in model.parameters():
            weight.grad = (3 * weight.detach() + 1).sin()
        optimizer.step()
    return model


def agree(model, reference, options, atol=1e-11):
    found = [a for layer in model for a, _ in pieces(layer.w.data, **options)]
    close(found, [layer.w.data for layer in reference], atol)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_each_block_goes_to_its_polar_factor_and_the_free_ones_stay(layout):
    shape, options = layout
    start, scale = torch.randn(shape, dtype=F64), options.get("scale", 1)
    layer = orthogonal(holding(start), "w", **options)
    distances = []
    pairs = zip(pieces(start, **options), pieces(layer.w.data, **options), strict=True)
    for (old, bound), (new, _) in pairs:
        if bound:
            close(new.flatten(1), scale * torch.from_numpy(scipy.linalg.polar(old.flatten(1))[0]))
            distances.append((new - old).norm().item())
        else:
            same(new, old)
    projected = layer.w.detach().clone()
    layer.w.data.copy_(start)
    assert check(layer) == {"w": pytest.approx(max(distances))}
    close(project_(layer).w.data, projected)


def test_a_batch_of_wide_matrices():
    w = orthogonal(holding(torch.randn(4, 8, 32)), "w", batch_dims=1).w
    close(w @ w.mT, torch.eye(8).expand(4, 8, 8), 1e-6)


@pytest.mark.parametrize("make", cases(OPTIMIZERS))
@pytest.mark.parametrize("layout", cases(LAYOUTS, 2))
def test_blocks_train_as_separate_weights_do(make, layout, device):
    options = layout[1]
    if make is OPTIMIZERS["muon"] and "batch_dims" in options and "which" in options:
        pytest.skip("Muon takes the free blocks of a whole batch as one matrix")
    model = fused(layout, 3, device=device)
    reference = apart(model, options)
    for part in (model[:1], model[1:]):  # One weight alone, and a stack.
        train(part, make(part))
    agree(model, train(reference, make(reference)), options)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["plain", "blind"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dtype", [F64, torch.complex128])
def test_without_kernels_and_without_looking(path, layout, dtype, request):
    model, make = fused(layout, 2, dtype), OPTIMIZERS["adam"]
    reference = apart(model, layout[1])
    train(reference, make(reference))
    request.getfixturevalue(path)
    agree(train(model, make(model)), reference, layout[1])


def test_a_free_block_follows_torchs_adamw():
    model = fused(LAYOUTS["q and k"])
    value = holding(model[0].w.data[8:])
    train(model, OPTIMIZERS["adamw"](model))
    train(value, torch.optim.AdamW(value.parameters(), 0.05, weight_decay=0.1))
    close(model[0].w.data[8:], value.w.data)


@pytest.mark.parametrize("name", ["heads", "q and k", "side by side"])
def test_the_kernels_take_blocks(name, monkeypatch):
    points, run = [], Kernel.run
    monkeypatch.setattr(Kernel, "run", lambda self: points.append(self.job.points) or run(self))
    model = fused(LAYOUTS[name])
    points.clear()
    train(model, RiemannianAdam(model), 2)
    if manopt._kernels._library.active is None:
        pytest.skip("the kernels are not built")
    assert points == [2 if name == "q and k" else 3] * 2


@pytest.mark.parametrize("make", cases(OPTIMIZERS))
@pytest.mark.parametrize("dtype", cases({"float32": torch.float32, "bfloat16": torch.bfloat16}))
@pytest.mark.parametrize("name", ["heads", "ends"])
def test_a_run_resumes_from_its_state_and_from_copies(make, dtype, name):
    model = fused(LAYOUTS[name], dtype=dtype)
    train(model, optimizer := make(model))
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    file.seek(0)
    weights, state = torch.load(file)
    fresh = fused(LAYOUTS[name], dtype=dtype)
    fresh.load_state_dict(weights)
    (resumed := make(fresh)).load_state_dict(state)
    copies = copy.deepcopy((model, optimizer)), pickle.loads(pickle.dumps((model, optimizer)))
    train(model, optimizer)
    for pair in [(fresh, resumed), *copies]:
        same(train(*pair)[0].w.data, model[0].w.data)


def test_the_stored_keys_of_a_weight_with_free_blocks():
    model = fused(LAYOUTS["q and k"], dtype=torch.bfloat16)
    train(model, optimizer := RiemannianAdam(model, second_moment="point"), 1)
    assert {key: a.shape for key, a in optimizer.state_dict()["state"][0].items()} == {
        **{"step[0:2]": (), "exp_avg[0:2]": (8, 4), "exp_avg_sq[0:2]": (2, 1)},
        **{"step[2:3]": (), "exp_avg[2:3]": (4, 4), "exp_avg_sq[2:3]": (4, 4)},
        **{"master[0:2]": (8, 4), "master[2:3]": (4, 4)},
        **{"geometry[0:2]": (128,), "geometry[2:3]": (128,)},
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_steps_add_up_in_half_precision(dtype):
    model = fused(LAYOUTS["ends"], dtype=dtype)
    reference = apart(model, LAYOUTS["ends"][1])
    for own in (model, reference):
        train(own, RiemannianSGD(own, 1e-3), 8)
    agree(model, reference, LAYOUTS["ends"][1], 0)


CUTS = [{"blocks": 3}, {"blocks": 2}, {"blocks": 3, "which": [0]}, {"blocks": 3, "which": [1, 2]}]


@pytest.mark.parametrize(("old", "new"), [*itertools.permutations([*CUTS, None], 2)])
def test_the_state_of_other_blocks_is_refused(old, new):
    first, second = (
        holding(torch.randn(12, 3)) if cut is None else fused(((12, 3), cut)) for cut in (old, new)
    )
    train(first, optimizer := OPTIMIZERS["element"](first), 1)
    other, before = OPTIMIZERS["element"](second), copy.deepcopy(second)
    with pytest.raises(ValueError, match="the state of .* belongs to"):  # noqa: PT012
        other.load_state_dict(optimizer.state_dict())
        train(second, other)
    same([*second.parameters()], [*before.parameters()])


@pytest.mark.parametrize("which", [None, [0], [0, 1]])
def test_the_state_of_blocks_along_the_other_axis_is_refused(which):
    first, second = (fused(((6, 6), {"blocks": 3, "which": which, "dim": dim})) for dim in (0, 1))
    train(first, optimizer := OPTIMIZERS["element"](first), 1)
    (other := OPTIMIZERS["element"](second)).load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="the state of .* belongs to"):
        train(second, other)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_is_listed_and_applied_again(layout):
    model = fused(layout)
    bare = nn.ModuleList([holding(model[0].w.data)])
    manopt.nn.apply_constraints(bare, manopt.nn.constraints(model))
    assert recorded(bare[0], "w") == recorded(model[0], "w")


def test_blocks_may_be_chosen_anew_or_freed_during_a_run():
    model = fused(LAYOUTS["q and k"])
    train(model, optimizer := RiemannianAdam(model, 0.1))
    orthogonal(model[0], "w", blocks=3, which=[2])
    value = train(model, optimizer)[0].w.data[8:]
    optimizer.stabilize()
    close(value.T @ value, torch.eye(4, dtype=F64))
    unconstrain(model[0], "w")
    train(model, optimizer)
    assert (value.T @ value - torch.eye(4)).norm() > 0.1


def test_a_bad_gradient_in_a_free_block_or_a_bad_start_changes_nothing():
    model = fused(LAYOUTS["ends"])
    w, optimizer = model[0].w, RiemannianAdam(model)
    w.grad, before = torch.ones_like(w), w.detach().clone()
    w.grad[4] = math.nan
    with pytest.raises(manopt.NonFiniteError, match=r"0\.w"):
        optimizer.step()
    same(w.data, before)
    w.data[-1] *= 2
    with pytest.raises(ValueError, match=r"0\.w is not on Stiefel"):
        train(model, RiemannianAdam(model))
    same(w.data[:-1], before[:-1])


@pytest.mark.parametrize("order", [1, 2, math.inf])
@pytest.mark.parametrize("name", ["heads", "ends", "batch with free", "wide, side by side"])
def test_clipping_counts_blocks_as_separate_weights(order, name):
    model = fused(LAYOUTS[name])
    reference = apart(model, LAYOUTS[name][1])
    for weight in (*model.parameters(), *reference.parameters()):
        weight.grad = (3 * weight.detach() + 1).sin()
    close(clip_grad_norm_(model, 0.1, order), clip_grad_norm_(reference, 0.1, order))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["heads", "q and k", "batch of blocks", "batch with free"])
@pytest.mark.parametrize("rule", [manopt.GradientDescent, InPlace])
def test_a_sparse_gradient_steps_as_the_dense(name, rule):
    results = []
    for sparse in (False, True):
        torch.manual_seed(0)
        model = fused(LAYOUTS[name])
        grad = torch.randn_like(w := model[0].w)
        grad[1:-1] = grad[0] = 0
        w.grad = grad.to_sparse(1) if sparse else grad
        norm = clip_grad_norm_(model, 1.0)
        RiemannianOptimizer(model, rule, 0.1).step()
        results.append((norm, w.data))
    close(*results)


@pytest.mark.slow
def test_compiled_steps(compiler):
    layout = LAYOUTS["q and k"]
    model = fused(layout)
    reference = apart(model, layout[1])
    optimizer = RiemannianSGD(model, 0.05, 0.9)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    train(reference, RiemannianSGD(reference, 0.05, 0.9))
    agree(train(model, optimizer), reference, layout[1])
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= graphs + 2


@pytest.mark.slow
def test_attention_and_recurrent_layers():
    attention = orthogonal(nn.MultiheadAttention(8, 2), "in_proj_weight", blocks=6, which=range(4))
    lstm = orthogonal(nn.LSTM(8, 5), "weight_hh_l0", blocks=4)
    model, x = nn.ModuleList([attention, lstm]), torch.randn(6, 3, 8)
    optimizer, losses = RiemannianAdam(model, 0.03), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append((lstm(attention(x, x, x)[0])[0] - 0.5).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 4
    for matrices in (attention.in_proj_weight[:16].view(4, 4, 8), lstm.weight_hh_l0.view(4, 5, 5)):
        values = torch.linalg.svdvals(matrices)
        close(values, torch.ones_like(values), 1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"blocks": 4}, ValueError, r"blocks must divide axis 0 of weight.*\(6, 2\), got 4"),
        ({"blocks": 3, "dim": 1}, ValueError, "blocks must divide axis 1"),
        ({"blocks": 2, "dim": 2}, ValueError, "dim must be an axis"),
        ({"blocks": 0}, ValueError, "blocks must be at least 1"),
        ({"blocks": 3, "which": 1}, TypeError, "which must be a list"),
        ({"blocks": 3, "which": "01"}, TypeError, "which must be a list"),
        ({"blocks": 3, "which": [True, False]}, TypeError, "each entry of which"),
        ({"blocks": 3, "which": [-1]}, ValueError, "at least 0"),
        ({"blocks": 3, "which": [3]}, ValueError, "below blocks=3"),
        ({"blocks": 3, "which": [1, 1]}, ValueError, "different blocks"),
        ({"blocks": 3, "which": []}, ValueError, "one or more"),
        ({"which": [0, 1]}, ValueError, "below blocks=1"),
        ({"batch_dims": 1}, ValueError, "at least 3 axes"),
    ],
)
def test_errors_name_the_option(options, error, message):
    with pytest.raises(error, match=message):
        orthogonal(nn.Linear(2, 6), **options)


def test_blocks_are_cut_where_the_rows_or_the_columns_start():
    with pytest.raises(ValueError, match="dim must be 0 or 1, .* got -1"):
        orthogonal(nn.Conv1d(2, 2, 2), blocks=2, dim=-1)
