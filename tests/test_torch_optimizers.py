"""An optimizer that knows nothing of constraints keeps them and finds the optimum, or refuses."""

import copy
import functools
import gc
import math
import pickle
import subprocess
import sys
import weakref

import pytest
import scipy.linalg
import torch
from networks import OPTIMIZERS, network, train, trained
from support import F64, MANIFOLDS, close, has, over, same
from torch import nn, optim

import manopt
from manopt.nn import check, constrain, orthogonal, unit_norm
from manopt.optim import RiemannianAdam, RiemannianSGD


class Lion(optim.Optimizer):
    """A rule from outside torch, which moves each entry by the sign of its momentum."""

    def __init__(self, params, lr, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure=None):
        if closure:
            with torch.enable_grad():
                closure()
        for group in self.param_groups:
            for weight in group["params"]:
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(mean.lerp(weight.grad, 0.5).sgn(), alpha=group["lr"])
                mean.lerp_(weight.grad, 0.3)


def rule(kind, lr, **options):
    return functools.partial(kind, lr=lr, **options)


QUICK = {"betas": (0.5, 0.99)}
RULES = {
    "SGD": rule(optim.SGD, 0.2, momentum=0.3),
    "Adam": rule(optim.Adam, 0.05, **QUICK),
    "Adam, coupled decay": rule(optim.Adam, 0.05, weight_decay=0.5, **QUICK),
    "AdamW, fused": rule(optim.AdamW, 0.05, weight_decay=0.5, fused=True, **QUICK),
    "RMSprop": rule(optim.RMSprop, 0.02, weight_decay=0.5),
    "Lion": rule(Lion, 0.05),
}
MORE = {
    "SGD, fused": rule(optim.SGD, 0.2, momentum=0.3, nesterov=True, weight_decay=0.5, fused=True),
    "Adam, fused": rule(optim.Adam, 0.05, weight_decay=0.5, amsgrad=True, fused=True, **QUICK),
    "Adam, foreach": rule(optim.Adam, 0.05, weight_decay=0.5, foreach=True, **QUICK),
    "centred RMSprop": rule(optim.RMSprop, 0.01, momentum=0.3, centered=True),
    "NAdam": rule(optim.NAdam, 0.05, weight_decay=0.5, **QUICK),
    "RAdam": rule(optim.RAdam, 0.2, weight_decay=0.5, decoupled_weight_decay=True, **QUICK),
    "Adamax": rule(optim.Adamax, 0.1, weight_decay=0.5, **QUICK),
    "Adagrad": rule(optim.Adagrad, 0.5, weight_decay=0.5),
    "Adadelta": rule(optim.Adadelta, 3.0, eps=1e-3, weight_decay=0.5),
    "Adafactor": rule(optim.Adafactor, 0.1, weight_decay=0.5),
    "ASGD": rule(optim.ASGD, 0.3, weight_decay=0.5),
    "Rprop": rule(optim.Rprop, 0.01, step_sizes=(1e-12, 0.1)),
    "Muon": rule(optim.Muon, 0.1, momentum=0.3),
}


def holding(value):
    return nn.ParameterDict({"w": nn.Parameter(value.clone())})


def descend(optimizer, loss, steps=150, fall=1e-4, step=None):
    """The rate stays for a third of the steps, and then falls."""

    def closure():
        optimizer.zero_grad()
        loss().backward()

    for i in range(steps):
        step(closure) if step else (closure(), optimizer.step())
        for group in optimizer.param_groups if 3 * i > steps else ():
            group["lr"] *= fall ** (1.5 / steps)


def polar(a):
    return torch.from_numpy(scipy.linalg.polar(a.detach().cpu().to(F64))[0]).to(a)


def procrustes(seed, shape=(6, 3), dtype=F64, device=None, **options):
    """A layer, a loss whose gradient at the optimum points far off the manifold, and its `a`."""
    torch.manual_seed(seed)
    u, _, vh = torch.linalg.svd(torch.randn(shape, dtype=dtype), full_matrices=False)
    a = (u * (1 + torch.rand(min(shape), dtype=dtype)) @ vh).to(device)
    layer = orthogonal(holding(a + 0.2 * torch.randn_like(a)), "w", **options)
    return layer, lambda: -(a * layer.w).sum(), a


@pytest.mark.parametrize(
    "name", [*RULES, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE)]
)
def test_the_known_optimum_of_generated_problems(name, dtype, device):
    make, seed = (RULES | MORE)[name], len(name)
    shape, scale = [(6, 3), (3, 7), (4, 4)][seed % 3], [1, 0.7][seed % 2]
    layer, loss, a = procrustes(seed, shape, dtype, device, scale=scale)
    descend(make(layer.parameters()), loss)
    assert check(layer)["w"] < 20 * torch.finfo(dtype).eps
    close(layer.w.data, scale * polar(a), 5e-5)


def test_projecting_alone_would_end_elsewhere():
    layer, loss, a = procrustes(0)
    optimizer = RULES["Adam"](manopt.nn.unconstrain(layer, "w").parameters())
    optimizer.register_step_post_hook(lambda *_: layer.w.data.copy_(polar(layer.w)))
    descend(optimizer, loss)
    assert (layer.w - polar(a)).norm() > 0.1


@pytest.mark.parametrize(
    "make", [RULES["SGD"], rule(optim.Adam, 0.02, betas=(0.7, 0.9), weight_decay=0.5, amsgrad=True)]
)
def test_the_optimum_is_reached_to_rounding(make):
    layer, loss, a = procrustes(1)
    descend(make(layer.parameters()), loss, 200, fall=1)
    close(layer.w.data, polar(a), 1e-13)


@pytest.mark.parametrize("name", ["Adam, coupled decay", "AdamW, fused", "Lion"])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_closure_gives_the_same_steps(name, by_keyword):
    (layer, loss, _), (twin, twins_loss, _) = procrustes(2), procrustes(2)
    optimizer = RULES[name](layer.parameters())
    step = (lambda closure: optimizer.step(closure=closure)) if by_keyword else optimizer.step
    descend(optimizer, loss, 9, step=step)
    descend(RULES[name](twin.parameters()), twins_loss, 9)
    same(layer.w, twin.w)


def test_maximizing_with_decay():
    layer, loss, a = procrustes(3)
    descend(RULES["Adam, coupled decay"](layer.parameters(), maximize=True), lambda: -loss())
    close(layer.w.data, polar(a), 1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["Adam, coupled decay", "Adam, fused", "Adagrad", "RMSprop"])
def test_coupled_decay_changes_no_step_where_points_have_one_norm(name, dtype):
    """Most rows have no gradient, and an adaptive rule would magnify any trace of the decay."""
    start, target = unit_norm(nn.Embedding(8, 5)).to(dtype), torch.randn(5)

    def trained_with(decay):
        layer = copy.deepcopy(start)
        optimizer = (RULES | MORE)[name](layer.parameters(), weight_decay=decay)
        descend(optimizer, lambda: (layer.weight[0] * target).sum(), 10, fall=1)
        assert optimizer.param_groups[0]["weight_decay"] == decay
        return layer.weight.data

    assert torch.equal(trained_with(0.3), trained_with(0))
    assert not torch.equal(trained_with(0)[0], start.weight[0])


@pytest.mark.parametrize("make", [RULES["Adam"], rule(RiemannianAdam, 0.05, **QUICK)])
def test_clipping_by_value_keeps_the_optimum(make, dtype):
    layer, loss, a = procrustes(2, dtype=dtype)
    optimizer = make(layer.parameters())

    def step(closure):
        closure()
        nn.utils.clip_grad_value_(layer.parameters(), clip_value=0.1)
        assert layer.w.grad.abs().max() <= 0.1
        optimizer.step()

    descend(optimizer, loss, step=step)
    close(layer.w.data, polar(a), 5e-5)


@over([M for M in MANIFOLDS if not M._composite])
def test_clipping_by_value_first_removes_just_the_normal_part(manifold):
    x = manifold.random_point(2, dtype=F64)
    layer, g = constrain(holding(x), "w", manifold), torch.randn_like(x)

    def clipped(grad):
        layer.w.grad = grad.clone()
        nn.utils.clip_grad_value_(layer.w, math.inf)
        return layer.w.grad

    if not x.is_complex():  # torch clips no complex gradient.
        kept = clipped(g)
        close(manifold.riemannian_gradient(x, kept), manifold.riemannian_gradient(x, g), 1e-8)
        assert clipped(g - kept).abs().max() < 1e-8


@pytest.mark.parametrize("c", [1.0, manopt.Curvature], ids=["fixed", "learned"])
def test_clipping_by_value_leaves_small_gradients_far_out_on_the_hyperboloid(c, dtype):
    M = manopt.Lorentz(3, c() if callable(c) else c)
    origin = M.origin(5, dtype=dtype)
    layer = constrain(holding(M.exp(origin, 8 * M.random_tangent(origin)).detach()), "w", M)
    M.dist(origin, layer.w).sum().backward()
    before = layer.w.grad.clone()
    nn.utils.clip_grad_value_(layer.w, 1.0)
    assert torch.equal(layer.w.grad, before)


def test_clipping_by_value_clips_an_infinite_entry():
    layer, loss, _ = procrustes(0)
    loss().backward()
    layer.w.grad[0, 0] = math.inf
    nn.utils.clip_grad_value_(layer.w, 1.0)
    assert layer.w.grad[0, 0] == layer.w.grad.abs().max() == 1


def test_a_step_that_torch_refuses_leaves_decaying_weights_on_their_manifold():
    layer, loss, _ = procrustes(0)
    other = nn.Embedding(3, 2, sparse=True)
    (loss() + other(torch.arange(2)).sum()).backward()
    with pytest.raises(RuntimeError, match="sparse"):
        RULES["Adam, coupled decay"]([layer.w, other.weight]).step()
    assert check(layer)["w"] < 1e-14


def test_blocks_that_are_free_decay_as_in_torch():
    torch.manual_seed(0)
    a = torch.cat([procrustes(seed, (3, 5))[2] for seed in range(3)])
    layers = nn.ModuleList(orthogonal(holding(a + 0.1), "w", blocks=3, which=(0, 2)) for _ in "ab")
    optimizer = RULES["Adam, coupled decay"](layers.parameters())
    descend(optimizer, lambda: sum((own.w - a).square().sum() / 2 for own in layers))
    first, free, last = a.chunk(3)
    for own in layers:
        close(own.w.data, torch.cat([polar(first), free / 1.5, polar(last)]), 1e-7)


def test_unit_columns_filter_banks_and_complex_weights():
    a, b = torch.randn(4, 3, dtype=F64), procrustes(0, (2, 6))[2]
    c = torch.eye(3) + 0.3 * torch.randn(3, 3, dtype=torch.complex128)
    model = nn.ModuleList(
        [
            unit_norm(holding(a + 0.3), "w", dim=0),
            orthogonal(holding(b.view(2, 3, 2) + 0.2), "w"),
            orthogonal(holding(c + 0.1j), "w"),
        ]
    )
    targets = [a, b.view(2, 3, 2), c]

    def loss():
        return sum((m.w - t).abs().square().sum() for m, t in zip(model, targets, strict=True))

    descend(RULES["Adam, coupled decay"](model.parameters()), loss)
    unitary = torch.from_numpy(scipy.linalg.polar(c)[0])
    close([m.w.data for m in model], [a / a.norm(dim=0), polar(b).view(2, 3, 2), unitary], 1e-7)


def test_a_principal_subspace_that_a_group_named():
    grassmann, values = manopt.Grassmann(6, 2), torch.linspace(2, 0, 6, dtype=F64)
    basis = manopt.Orthogonal(6).random_point(dtype=F64)
    x, c = nn.Parameter(grassmann.random_point(dtype=F64)), basis * values @ basis.T
    RiemannianSGD([{"params": [x], "manifold": grassmann}])
    descend(RULES["Adam"]([x]), lambda: -torch.trace(x.T @ c @ x), 300)
    close((x @ x.T).detach(), basis[:, :2] @ basis[:, :2].T, 1e-7)


def test_decay_counts_where_points_differ_in_norm():
    a = torch.randn(3, 3, dtype=F64)
    layer = constrain(holding(torch.eye(3, dtype=F64)), "w", manopt.Symmetric(3))
    optimizer = RULES["Adam, coupled decay"](layer.parameters(), lr=0.2)
    descend(optimizer, lambda: (layer.w - a).square().sum() / 2)
    close(layer.w.data, (a + a.T) / 2 / 1.5, 1e-7)


@pytest.mark.slow
@over([m for m in MANIFOLDS if not m._composite])
def test_every_manifold_is_solved_or_refused(manifold):
    start = manifold.random_point(2, dtype=F64)
    target = manifold.retract(start, 0.3 * manifold.random_tangent(start))
    noise = 0.2 * torch.randn_like(start)
    layer = constrain(holding(start), "w", manifold)
    optimizer = RULES["Adam"](layer.parameters())
    if not manifold._ambient_metric:
        with pytest.raises(ValueError, match="knows nothing of that manifold's metric"):
            descend(optimizer, lambda: layer.w.abs().sum())
        same(layer.w.data, start)
        assert not optimizer.state
    elif not manifold._quotient:
        off = target + (noise - manifold.to_tangent(target, noise)) / 2
        descend(optimizer, lambda: (layer.w - off).abs().square().sum())
        close(layer.w.data, target, 1e-6)
    else:

        def gap():
            if has(manifold, "dist"):
                return manifold.dist(layer.w, target).square().sum()
            if isinstance(manifold, manopt.Flag):
                first = [(layer.w[..., :k], target[..., :k]) for k in manifold.signature]
                return sum((x @ x.mH - y @ y.mH).abs().square().sum() for x, y in first)
            return (layer.w @ layer.w.mH - target @ target.mH).abs().square().sum()

        descend(optimizer, gap)
        assert gap() < 1e-9
        assert manifold.contains(layer.w).all()


def test_plain_sgd_takes_the_steps_of_ours():
    model = network()
    close(train(model, optim.SGD(model.parameters(), 0.1)), trained(rule(RiemannianSGD, 0.1)))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_a_scaler_skips_its_overflows_and_changes_no_other_step(fused, unscale, device):
    (layer, loss, _), (twin, twins_loss, _) = (procrustes(4, device=device) for _ in "ab")
    make = functools.partial(RULES["Adam, coupled decay"], fused=fused)
    optimizer, scaler = make(layer.parameters()), torch.amp.GradScaler(device.type, 1024.0)
    for factor in (1, math.inf, 1, 1):
        optimizer.zero_grad()
        scaler.scale(factor * loss()).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    descend(make(twin.parameters()), twins_loss, 3, fall=1)
    close(layer.w.data, twin.w.data)
    assert scaler.get_scale() == 512


def test_a_scale_that_leaves_the_gradients_barely_finite():
    def stepped(scale):
        layer = unit_norm(holding(torch.ones(1, 16)), "w")
        layer["free"] = nn.Parameter(torch.ones(2))
        optimizer = RULES["SGD"](layer.parameters(), weight_decay=0.1, fused=True)
        scaler = torch.amp.GradScaler("cpu", scale)
        scaler.scale((layer.w * torch.linspace(1, 1.9, 16)).sum() + layer.free.sum()).backward()
        scaler.step(optimizer)
        return layer.state_dict()

    close(stepped(2.0**127), stepped(1.0), 1e-6)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_half_precision_complies_up_to_its_rounding(half):
    layer, _, a = procrustes(5)
    layer.to(half)
    descend(RULES["SGD"](layer.parameters()), lambda: -(a * layer.w).sum(), 40, fall=1)
    assert manopt.Stiefel(6, 3).contains(layer.w)
    close(layer.w.data.to(F64), polar(a), 5 * torch.finfo(half).eps)


@pytest.mark.slow
@pytest.mark.parametrize("constrained", [False, True])
def test_a_compiled_step(constrained, compiler):
    def run(wrap):
        model = network() if constrained else nn.Sequential(nn.Flatten(), nn.Linear(8, 3)).double()
        model.load_state_dict(starts.setdefault("", copy.deepcopy(model.state_dict())))
        optimizer = optim.Adam(model.parameters(), 0.02, weight_decay=0.1)
        step = wrap(optimizer.step)
        train(model, optimizer, 2, step=step)
        with torch.compiler.set_stance("fail_on_recompile"):
            network()  # Constraints that come and go are nothing to compile for.
            train(model, optimizer, 2, step=step)
        assert len(distances := check(model)) == 6 * constrained
        assert max(distances.values(), default=0) < 1e-14
        return model.state_dict()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    graphs, starts, _bystander = [], {}, network()
    close(run(lambda step: torch.compile(step, backend=backend)), run(lambda step: step), 1e-6)
    assert len(graphs) == 1


@pytest.mark.slow
def test_a_compiled_model_and_step_find_the_optimum(compiler):
    layer, loss, a = procrustes(6)
    optimizer = optim.AdamW(layer.parameters(), torch.tensor(0.05), **QUICK)

    @torch.compile
    def step(closure):
        closure()
        optimizer.step()

    descend(optimizer, loss, step=step)
    close(layer.w.data, polar(a), 1e-6)


# What the user has stays the user's.


def test_gradients_are_left_as_they_were_and_hooks_see_no_trick():
    layer, loss, a = procrustes(7)
    optimizer, seen = RULES["Adam, coupled decay"](layer.parameters()), []
    optimizer.register_step_post_hook(lambda *_: seen.append(check(layer)["w"]))
    descend(optimizer, loss, 1)
    optimizer.register_step_pre_hook(lambda *_: seen.append((layer.w.grad + a).norm()))
    grad = layer.w.grad
    optimizer.step()
    assert layer.w.grad is grad
    same(grad, -a)
    assert len(seen) == 3
    assert max(seen) < 1e-14


@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_subclass_that_calls_its_parents_step_and_clears_the_gradients(set_to_none):
    class Clearing(optim.AdamW):
        def step(self):
            super().step()
            layer.w.data *= 1.1
            self.zero_grad(set_to_none)

    (layer, loss, _), (twin, twins_loss, _) = procrustes(8), procrustes(8)
    descend(optim.AdamW(twin.parameters(), 0.05), twins_loss, 4, fall=1)
    optimizer = Clearing(layer.parameters(), 0.05)
    for _ in range(4):
        loss().backward()
        optimizer.step()
    close(layer.w.data, twin.w.data)


class Lookahead(optim.Optimizer):
    """Goes half of the way that another optimizer goes."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.parts = [inner]

    @torch.no_grad()
    def step(self):
        (weight,) = self.param_groups[0]["params"]
        before = weight.clone()
        self.parts[0].step()
        weight.lerp_(before, 0.5)


@pytest.mark.parametrize("inner", [RULES["Adam, coupled decay"], rule(RiemannianSGD, 0.6)])
def test_a_wrapper_that_mixes_steps(inner):
    layer, loss, a = procrustes(9)
    optimizer = Lookahead(inner(layer.parameters()))
    descend(optimizer, loss, 1)
    assert check(layer)["w"] < 1e-14
    descend(optimizer, loss)
    close(layer.w.data, polar(a), 1e-6)


def test_an_optimizer_that_holds_another_for_other_weights():
    layer, loss, a = procrustes(10)
    optimizer = RULES["Lion"](layer.parameters())
    optimizer.for_the_rest = optim.AdamW([nn.Parameter(torch.ones(1))])
    descend(optimizer, loss)
    close(layer.w.data, polar(a), 5e-5)


def test_an_optimizer_that_steps_copies_of_the_weights():
    class Offload(optim.Optimizer):
        def __init__(self, weight):
            super().__init__([weight], {"lr": 0.05})
            self.inner = optim.Adam([weight.detach().clone()], **QUICK)

        @torch.no_grad()
        def step(self):
            (weight,), (own,) = (a.param_groups[0]["params"] for a in (self, self.inner))
            own.grad, self.inner.param_groups[0]["lr"] = weight.grad, self.param_groups[0]["lr"]
            self.inner.step()
            weight.copy_(own)

    layer, loss, a = procrustes(11)
    descend(Offload(layer.w), loss)
    close(layer.w.data, polar(a), 1e-6)


@pytest.mark.parametrize("bind", [unit_norm, lambda layer: layer])
def test_a_weight_that_refers_to_its_optimizer_is_freed(bind):
    table()
    weight = bind(nn.Linear(2, 2)).weight
    weight.grad, weight.optimizer = torch.ones(2, 2), optim.Adam([weight])
    weight.optimizer.step()
    alive = weakref.ref(weight)
    del weight
    gc.collect()
    assert alive() is None


@pytest.mark.slow
def test_zero_redundancy(process_group):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = network()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), RiemannianAdam, lr=0.02, amsgrad=True)
    close(train(model, optimizer), trained(OPTIMIZERS["adam"]))
    model, twin = network(), network()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.Adam, weight_decay=0.1)
    close(train(model, optimizer), train(twin, optim.Adam(twin.parameters(), weight_decay=0.1)))


def test_constraints_that_come_and_go():
    layer = nn.Linear(3, 5).double()
    optimizer = optim.Adam(layer.parameters(), 0.1)

    def distance():
        descend(optimizer, lambda: layer.weight.sin().sum(), 1)
        return (layer.weight - polar(layer.weight)).norm()

    assert distance() > 0.1
    orthogonal(layer)
    assert distance() < 1e-14
    layer.weight.data *= 2
    assert distance() < 1e-14
    manopt.nn.unconstrain(layer)
    assert distance() > 0.01


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))])
def test_a_copy_and_a_resumed_run_go_on_alike(clone):
    model = network()
    train(model, optimizer := optim.AdamW(model.parameters(), 0.02), 2)
    twin, fresh = clone((model, optimizer)), network(seed=1)
    fresh.load_state_dict(model.state_dict())
    resumed = optim.AdamW(fresh.parameters())
    resumed.load_state_dict(clone(optimizer.state_dict()))
    expected = train(model, optimizer, 2)
    same([train(*twin, 2), train(fresh, resumed, 2)], [expected] * 2)


def test_flat_space_and_geoopts_parameters_are_left_alone():
    geoopt = pytest.importorskip("geoopt")
    flat = constrain(holding(torch.ones(2)), "w", manopt.Euclidean(2))
    theirs = geoopt.ManifoldParameter(torch.zeros(2), manifold=geoopt.PoincareBall())
    flat.w.grad, theirs.grad = torch.tensor([math.nan, 1]), torch.ones(2)
    geoopt.optim.RiemannianSGD([flat.w, theirs], 0.4).step()
    close([flat.w.data[1], theirs.data], [torch.tensor(0.6), torch.full((2,), -0.1)], 1e-6)


# Refusals.


def table(sparse=False):
    return unit_norm(nn.Embedding(4, 3, sparse=sparse))


def pruned():
    from torch.nn.utils import prune

    return prune.random_unstructured(table(), "weight", 0.5)


def frozen_under_a_curvature():
    layer = manopt.nn.HyperbolicEmbedding(4, manopt.Lorentz(3, manopt.Curvature()))
    layer.weight.requires_grad_(False)
    layer.register_forward_hook(lambda own, _, rows: rows * own.manifold.c())
    return layer


class ScheduleFree(optim.SGD):
    train = eval = lambda self: None


def untied():
    layer = table()
    layer.twin = nn.Parameter(layer.weight.data)
    return layer


def edited():
    layer = table()
    nn.init.ones_(layer.weight)
    return layer


@pytest.mark.parametrize("by_closure", [False, True])
@pytest.mark.parametrize(
    ("build", "make", "message"),
    [
        (lambda: table(sparse=True), optim.SparseAdam, "sparse.*manopt.optim"),
        (
            table,
            rule(Lion, 0.1, weight_decay=0.1),
            "Lion cannot keep weight of Emb.*weight_decay=0",
        ),
        (untied, optim.AdamW, "share their memory.*tie them again"),
        (table, rule(optim.SGD, 0.1, differentiable=True), "differentiable"),
        (
            lambda: manopt.nn.HyperbolicEmbedding(4, manopt.PoincareBall(3)),
            optim.AdamW,
            "torch's AdamW cannot keep .* on PoincareBall.*metric.*RiemannianAdamW",
        ),
        (frozen_under_a_curvature, optim.Adam, "whose Curvature it steps, on Lorentz"),
        (table, ScheduleFree, "eval.. and train.. write weights"),
        (pruned, optim.Adam, "no longer a parameter"),
        (edited, optim.Adam, "is not on Sphere.*project_"),
    ],
)
def test_what_would_be_wrong_is_refused_before_anything_changes(build, make, message, by_closure):
    layer, other = build(), nn.Parameter(torch.ones(2))
    optimizer = make([other, *layer.parameters()])
    before = copy.deepcopy([other, layer.state_dict()])
    with pytest.raises(ValueError, match=message):
        descend(
            optimizer,
            lambda: layer(torch.arange(2)).sum() + other.sum(),
            step=optimizer.step if by_closure else None,
        )
    same([other, layer.state_dict()], before)
    assert not optimizer.state


def test_a_line_search_is_refused():
    class Twice(optim.SGD):
        def step(self, closure):
            closure()
            self.param_groups[0]["params"][0].data += 1
            closure()

    for kind in (optim.LBFGS, Twice):
        layer, loss, _ = procrustes(0)
        optimizer, before = kind(layer.parameters()), layer.w.data.clone()
        with pytest.raises(ValueError, match="straight lines.*manopt.minimize"):
            descend(optimizer, loss, step=optimizer.step)
        same(layer.w.data, before)


def test_a_step_by_a_gradient_of_its_own_is_undone():
    class OwnGradient(Lion):
        def step(self, loss):
            (weight,) = self.param_groups[0]["params"]
            weight.data -= torch.autograd.grad(loss, weight)[0]

    layer, loss, _ = procrustes(0)
    before = layer.w.data.clone()
    with pytest.raises(ValueError, match="by no gradient that it was given"):
        OwnGradient(layer.parameters(), 0.1).step(loss())
    same(layer.w.data, before)


def test_only_torchs_optimizers_get_a_gradient_that_has_a_graph():
    layer, _, _ = procrustes(0)
    (layer.w.grad,) = torch.autograd.grad(layer.w.sin().sum(), layer.w, create_graph=True)
    with pytest.raises(ValueError, match="gradient has a graph"):
        Lion(layer.parameters(), 0.1).step()
    optim.Adam(layer.parameters(), 0.1).step()
    assert check(layer)["w"] < 1e-14


def test_a_manifold_in_the_group_of_a_torch_optimizer_is_refused():
    table()
    group = {"params": [nn.Parameter(torch.eye(2))], "manifold": manopt.Sphere(2)}
    with pytest.raises(ValueError, match="only the optimizers of manopt.optim read"):
        optim.Adam([group]).step()


def test_weights_that_do_not_move_are_not_refused():
    ball = manopt.nn.HyperbolicEmbedding(4, manopt.PoincareBall(3))
    frozen, unloaded = edited().requires_grad_(False), edited()
    model = nn.ModuleList([ball, frozen, unloaded])
    before = copy.deepcopy(model.state_dict())
    ball.weight.grad, unloaded.weight.grad = torch.ones(4, 3), torch.zeros(4, 3)
    optim.Adam(model.parameters(), lr=0).step()
    same(model.state_dict(), before)


@pytest.mark.parametrize(
    ("ours", "theirs", "shape", "reads"),
    [
        (rule(RiemannianSGD, 0.01, momentum=0.9), optim.SGD, (6, 3), True),
        (rule(RiemannianSGD, 0.01, momentum=0.9), optim.SGD, (4, 4), False),
        (RiemannianAdam, optim.Adam, (4, 4), True),
        (rule(RiemannianAdam, 0.01, second_moment="point"), optim.Adam, (6, 3), False),
    ],
)
def test_a_state_of_ours_goes_on_or_is_refused(ours, theirs, shape, reads):
    layer, loss, _ = procrustes(0, shape)
    descend(first := ours(layer.parameters()), loss, 3, fall=1)
    twin = copy.deepcopy(layer)
    (second := theirs(twin.parameters())).load_state_dict(copy.deepcopy(first.state_dict()))
    twin.w.grad, before = layer.w.grad.clone(), layer.w.data.clone()
    first.step()
    if reads:
        second.step()
        assert (twin.w - layer.w).norm() < 0.01 * (layer.w - before).norm()
    else:
        with pytest.raises(ValueError, match="only the optimizers of manopt.optim read"):
            second.step()


def test_ours_adds_the_two_parts_of_torchs_complex_second_moment():
    layer = unit_norm(holding(torch.randn(2, 3, dtype=torch.complex128)), "w")
    descend(theirs := optim.Adam(layer.parameters()), lambda: layer.w.imag.sum(), 2)
    (ours := RiemannianAdam(layer)).load_state_dict(theirs.state_dict())
    layer.w.grad.zero_()
    ours.step()
    squares = torch.view_as_real(theirs.state[layer.w]["exp_avg_sq"]).sum(-1)
    close(ours.state[layer.w]["exp_avg_sq"], 0.999 * squares)


def test_a_weight_is_checked_again_after_loading():
    model = network()
    train(model, optimizer := optim.Adam(model.parameters()), 1)
    optimizer.load_state_dict(optimizer.state_dict())
    nn.init.ones_(model[4].weight)
    with pytest.raises(ValueError, match="is not on Stiefel"):
        train(model, optimizer, 1)


def test_a_gradient_that_is_not_finite_changes_nothing(device):
    model = network().to(device)
    optimizer = optim.Adam(model.named_parameters())
    before = copy.deepcopy((train(model, optimizer, 1), optimizer.state_dict()["state"]))
    model[5].weight.grad[0, 0] = math.nan
    with pytest.raises(manopt.NonFiniteError, match=r"gradient of 5\.weight"):
        optimizer.step()
    same((model.state_dict(), optimizer.state_dict()["state"]), before)


def test_a_step_that_overflows_is_undone():
    layer, loss, _ = procrustes(0, dtype=torch.float32)
    before = layer.w.data.clone()
    with pytest.raises(manopt.NonFiniteError, match="constrained weights are as before"):
        descend(optim.SGD(layer.parameters(), 1e30), lambda: 1e30 * loss())
    same(layer.w.data, before)


# The lookup.


def test_the_norm_of_a_gradient_does_not_depend_on_which_optimizers_live():
    weight = nn.Parameter(torch.tensor([1.0, 0]))
    weight.grad = torch.tensor([4.0, 3])
    optimizer = RiemannianSGD([{"params": [weight], "manifold": manopt.Sphere(2)}])
    twin = copy.deepcopy(optimizer).param_groups[0]["params"][0]
    twin.grad = weight.grad.clone()
    assert manopt.nn.clip_grad_norm_(weight, 10) == 3
    del optimizer
    gc.collect()
    assert manopt.nn.clip_grad_norm_(weight, 10) == manopt.nn.clip_grad_norm_(twin, 10) == 3


def test_what_a_group_named_gives_way_to_what_is_said_later():
    layer = nn.Linear(2, 2)
    layer.weight.data = torch.eye(2)

    def kind():
        return [entry["type"] for entry in manopt.nn.constraints(layer).values()]

    first = RiemannianSGD([{"params": [layer.weight], "manifold": manopt.Sphere(2)}], 0.1)
    assert kind() == ["unit_norm"]
    RiemannianSGD([{"params": [layer.weight], "manifold": manopt.Stiefel(2, 2)}])
    assert kind() == ["orthogonal"]
    layer.weight.grad = torch.ones(2, 2)
    first.step()  # It keeps to its own group's.
    close(layer.weight.data, nn.functional.normalize(torch.tensor([[1, -0.1], [-0.1, 1]])), 1e-6)
    unit_norm(layer)
    assert kind() == ["unit_norm"]
    manopt.nn.unconstrain(layer)
    assert kind() == []


def test_lifting_a_constraint_reaches_the_optimizer_whose_group_named_it():
    layer = holding(torch.tensor([1.0, 0]))
    optimizer = RiemannianSGD([{"params": layer.parameters(), "manifold": manopt.Sphere(2)}], 1)
    manopt.nn.unconstrain(layer, "w")
    for own in optimizer, copy.deepcopy(optimizer):
        (weight,) = own.param_groups[0]["params"]
        weight.grad = torch.ones(2)
        own.step()
        assert weight.tolist() == [0, -1]
        own.step()
        assert weight.tolist() == [-1, -2]


def test_a_group_that_is_refused_constrains_nothing():
    layer = nn.Linear(3, 6)
    with pytest.raises(ValueError, match="shape"):
        RiemannianSGD([{"params": layer.parameters(), "manifold": manopt.Stiefel(6, 3)}])
    assert not manopt.nn.constraints(layer)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["manopt.nn.unit_norm(torch.nn.Linear(2, 2))", "load()"])
def test_hooks_come_with_the_first_constraint(first, tmp_path):
    torch.save(network(), path := tmp_path / "model.pt")
    program = f"""
import sys, torch
from torch.optim import swa_utils

def hooks():
    sources = vars(sys.modules["torch.optim.optimizer"]) | vars(torch.nn.modules.module)
    own = [a for name, a in sources.items() if name.startswith("_global_") and "hooks" in name]
    wrapped = swa_utils.AveragedModel.update_parameters, torch.nn.utils.clip_grad_value_
    return sum(map(len, own)), *wrapped

def load():
    return torch.load({str(path)!r}, weights_only=False)

before = hooks()
import manopt
manopt.optim.RiemannianAdam(torch.nn.Linear(2, 2))
assert hooks() == before
{first}
after = hooks()
assert after[0] == before[0] + 1 and not {{*after[1:]}} & {{*before}}
load()
assert hooks() == after
"""
    subprocess.run([sys.executable, "-c", program], check=True)
