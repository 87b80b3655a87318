"""Rules of a user's own, as steppers and as optimizers."""

import ast
import copy
import inspect
import io
import math
from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from networks import loss_of, network, train
from rules import RULES, Averaged, InPlace, Lion, Normalised, Shampoo, root
from support import F64, MANIFOLDS, Cylinder, close, over, parts, same
from torch import nn

import manopt
from manopt import Euclidean, NonFiniteError, Slot, Sphere, Stiefel
from manopt.optim import RiemannianOptimizer, _step

every_rule = pytest.mark.parametrize("rule", RULES)
SINGLE = [m for m in MANIFOLDS if parts(m) == [m]]


@over(SINGLE)
def test_lion_is_its_rule_in_the_public_geometry(manifold, either_path):
    x = y = manifold.random_point(2, dtype=F64)
    average, state = torch.zeros_like(x), None
    for egrad in torch.randn(3, *x.shape, dtype=x.dtype):
        y, state = Lion(manifold, 0.7).step(0.01, y, egrad, state)
        average = torch.lerp(manifold.riemannian_gradient(x, egrad), average, 0.7)
        after = manifold.retract(x, -0.01 * manifold.to_tangent(x, average.sgn()))
        x, average = after, manifold.transport(x, after, average)
    close((y, state["average"]), (x, average), 1e-10)


@over(SINGLE)
def test_promises_change_no_result(manifold):
    class Unpromised(Averaged):
        def direction(self, g, state, context):
            return super().direction(g, state, context)

    x = manifold.random_point(2, dtype=F64)
    ends = [rule(manifold).many_steps(0.02, 3, torch.cos, x)[0] for rule in (Averaged, Unpromised)]
    close(*ends, 1e-10)


def test_a_rule_sees_the_whole_tensor_however_large():
    x = torch.zeros(2048, 512)
    y, _ = Normalised(Euclidean(512)).step(1.0, x, grad := torch.randn_like(x))
    weights = [nn.Parameter(x.clone()), *(nn.Parameter(torch.zeros(3)) for _ in range(2))]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    RiemannianOptimizer(weights, Normalised, 1.0).step()
    close(y, -grad / grad.norm(), 1e-7)
    assert [a.double().norm().item() for a in weights] == pytest.approx([1] * 3, rel=1e-4)


def test_a_subclass_of_a_built_in_rule_inherits_no_promise():
    class Clipped(manopt.Adam):
        def direction(self, g, state, context):
            d, state = super().direction(g, state, context)
            return d.sign(), state

    manifold = manopt.SpecialOrthogonal(3)
    x, egrad = manifold.random_point(dtype=F64), torch.randn(3, 3, dtype=F64)
    d = manifold.to_tangent(x, manifold.to_tangent(x, egrad).sign())
    close(Clipped(manifold).step(0.1, x, egrad)[0], manifold.retract(x, -0.1 * d))
    with pytest.raises(ValueError, match="another manifold or rule"):
        Clipped(manifold).step(0.1, x, egrad, manopt.Adam(manifold).step(0.1, x, egrad)[1])


def test_shampoo_on_a_wide_layer_is_its_recurrence_on_the_transpose():
    layer = manopt.nn.orthogonal(nn.Linear(5, 2, bias=False).double())
    optimizer, manifold = RiemannianOptimizer(layer, Shampoo, 0.1), Stiefel(5, 2)
    x, left, right = layer.weight.detach().T.clone(), 0, 0
    for layer.weight.grad in torch.randn(4, 2, 5, dtype=F64):
        optimizer.step()
        g = manifold.to_tangent(x, layer.weight.grad.T)
        left, right = left + g @ g.T, right + g.T @ g
        x = manifold.retract(x, -0.1 * manifold.to_tangent(x, root(left) @ g @ root(right)))
    close((layer.weight.data.T, optimizer.state[layer.weight]["left"]), (x, left))


@given(
    st.sampled_from(RULES),
    st.sampled_from([None, Sphere(3), Stiefel(3, 3), manopt.PoincareBall(3), Cylinder()]),
    st.lists(st.sampled_from([(), (2,), (1, 2)]), min_size=1, max_size=4),
    st.integers(0, 99),
)
def test_an_optimizer_steps_each_weight_as_the_stepper_would(rule, manifold, batches, seed):
    torch.manual_seed(seed)
    space = manifold or Euclidean(3)
    xs = [space.random_point(*batch, dtype=F64) for batch in batches]
    weights, states = [nn.Parameter(x.clone()) for x in xs], [None] * len(xs)
    optimizer = RiemannianOptimizer([{"params": weights, "manifold": manifold}], rule, 0.02)
    for _ in range(3):
        for i, weight in enumerate(weights):
            weight.grad = torch.randn_like(weight) if torch.rand(()) < 0.8 else None
            if weight.grad is not None:
                xs[i], states[i] = rule(space).step(0.02, xs[i], weight.grad, states[i])
        optimizer.step()
    close([weight.data for weight in weights], xs)


def test_only_a_pointwise_rule_is_stacked(monkeypatch):
    shapes, update = [], _step.updated
    monkeypatch.setattr(_step, "updated", lambda *a: shapes.append(a[3].shape) or update(*a))
    weights = [nn.Parameter(torch.ones(3)) for _ in range(2)]
    for weight in weights:
        weight.grad = torch.ones(3)
    for rule in (Averaged, Lion):
        RiemannianOptimizer(weights, rule).step()
    assert shapes == [(2, 3), (3,), (3,)]


@every_rule
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16])
def test_a_network_trains_and_resumes_bit_for_bit(rule, kind, either_path):
    model = network(kind)
    optimizer, first = RiemannianOptimizer(model, rule, lr=0.01), loss_of(model).item()
    train(model, optimizer, 3)
    torch.save((model, optimizer), whole := io.BytesIO())
    torch.save((model.state_dict(), optimizer.state_dict()), apart := io.BytesIO())
    expected = train(model, optimizer, 3)
    optimizer.check()
    assert loss_of(model) < first
    assert max(manopt.nn.check(model).values()) < 20 * torch.finfo(kind).eps
    same(train(*torch.load(io.BytesIO(whole.getvalue()), weights_only=False), 3), expected)
    weights, state = torch.load(io.BytesIO(apart.getvalue()), weights_only=True)
    (twin := network(kind, seed=1)).load_state_dict(weights)
    (successor := RiemannianOptimizer(twin, rule)).load_state_dict(state)
    same(train(twin, successor, 3), expected)


@every_rule
def test_a_checkpoint_resumes_bit_for_bit(rule, tmp_path):
    stepper = rule(manopt.Product({"u": Stiefel(4, 2), "s": Euclidean(2)}))
    x, gradient = stepper.manifold.random_point(), lambda x: {k: a.cos() for k, a in x.items()}
    manopt.save(tmp_path / "run.pt", stepper, *stepper.many_steps(0.1, 2, gradient, x))
    loaded, *half = manopt.load(tmp_path / "run.pt")
    same(loaded.many_steps(0.1, 2, gradient, *half), stepper.many_steps(0.1, 4, gradient, x))


@every_rule
def test_a_sparse_gradient_moves_the_rows_that_it_touches(rule, either_path):
    sparse = manopt.nn.unit_norm(nn.Embedding(6, 3, sparse=True, dtype=F64))
    dense = copy.deepcopy(sparse)
    optimizers = [RiemannianOptimizer(table, rule, 0.1) for table in (sparse, dense)]
    for rows in ([1, 4, 4], [2, 4]):
        before = sparse.weight.detach().clone()
        sparse.zero_grad()
        sparse(torch.tensor(rows)).exp().sum().backward()
        dense.weight.grad = sparse.weight.grad.to_dense()
        for optimizer in optimizers:
            optimizer.step()
        close(sparse.weight[rows], dense.weight[rows])
        assert (sparse.weight != before).any(1).nonzero().flatten().tolist() == sorted(set(rows))


def test_options_belong_to_groups_and_schedulers_may_change_them():
    weights = [nn.Parameter(torch.zeros(2, dtype=F64)) for _ in range(2)]
    groups = [{"params": weights[:1]}, {"params": weights[1:], "beta": 0.5, "maximize": True}]
    optimizer = RiemannianOptimizer(groups, Lion, 0.1, weight_decay=2, decoupled_weight_decay=True)
    assert [group["beta"] for group in optimizer.param_groups] == [0.9, 0.5]
    for _ in range(2):
        for weight in weights:
            weight.grad = torch.ones(2, dtype=F64)
        optimizer.step()
        optimizer.param_groups[0]["beta"] = 0.0
    averages = [optimizer.state[weight]["average"][0].item() for weight in weights]
    assert averages == pytest.approx([1, -0.75])
    assert [weight[0].item() for weight in weights] == pytest.approx([-0.18, 0.18])


def test_a_slot_with_a_shape_of_its_own_belongs_to_no_row():
    weight, grad = nn.Parameter(torch.ones(4, 4)), torch.zeros(4, 4)
    grad[1] = torch.arange(4.0)
    weight.grad = grad.to_sparse(1)
    (optimizer := RiemannianOptimizer([weight], Shampoo, 0.1)).step()
    same(optimizer.state[weight]["right"], grad.T @ grad)


def test_weight_decay_passes_untouched_rows_by():
    weight = nn.Parameter(torch.ones(100, 2))
    weight.grad = torch.eye(100, 1).expand(-1, 2).to_sparse(1)
    RiemannianOptimizer([weight], Normalised, 1.0, weight_decay=0.1).step()
    assert (weight - 1).norm().item() == pytest.approx(1)


@dataclass(frozen=True)
class Optioned(manopt.Stepper):
    maximize: bool = False
    gains: torch.Tensor = field(default_factory=lambda: torch.ones(2))

    def direction(self, g, state, context):
        return g * self.gains.exp().log() * (-1 if self.maximize else 1), {}


@pytest.mark.parametrize(
    ("rule", "top", "group", "end"),
    [
        (Optioned, {"maximize": True}, {}, [2, 2]),
        (Optioned, {"gains": torch.tensor([1.0, 2])}, {}, [-2, -4]),
        (Optioned, {}, {"gains": torch.tensor(3.0)}, [-6, -6]),
        (lambda M, **options: manopt.Momentum(M, **options), {}, {"momentum": 0.0}, [-1.9, -1.9]),
    ],
)
def test_options_of_any_kind_reach_the_rule(rule, top, group, end):
    weight = nn.Parameter(torch.zeros(2))
    weight.grad = torch.ones(2)
    optimizer = RiemannianOptimizer([{"params": [weight], **group}], rule, 1.0, **top)
    optimizer.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    optimizer.step()
    assert weight.tolist() == pytest.approx(end)


def test_the_state_of_another_rule_is_refused():
    weight = nn.Parameter(torch.zeros(2))
    weight.grad = torch.ones(2)
    (theirs := torch.optim.Adam([weight])).step()
    with pytest.raises(ValueError, match="another optimizer: it has no 'beta'"):
        RiemannianOptimizer([weight], Lion).load_state_dict(theirs.state_dict())
    (ours := RiemannianOptimizer([weight], manopt.Adam)).load_state_dict(theirs.state_dict())
    with pytest.raises(ValueError, match="another rule: it has .'exp_avg'"):
        ours.step()


def test_a_complex_weight_reaches_the_rule_as_it_is():
    weight = nn.Parameter(torch.zeros(1, dtype=torch.complex128))
    weight.grad = torch.tensor([3 + 4j], dtype=torch.complex128)
    RiemannianOptimizer([weight], Lion, 1.0).step()
    close(weight.data, -weight.grad / 5)


def test_a_rule_that_writes_into_its_arguments_harms_nothing():
    stepper, x, grad = InPlace(Euclidean(3)), torch.zeros(3), torch.ones(3)
    arguments = (*stepper.step(0.1, x, grad)[:1], grad, stepper.step(0.1, x, grad)[1])
    kept = copy.deepcopy(arguments)
    _, state = stepper.step(0.1, *arguments)
    state["idle"] += 1
    same(arguments, kept)
    assert state["step"] == 2


@dataclass(frozen=True)
class Answering(manopt.Stepper):
    answer: object = None
    declared: object = None

    def __post_init__(self):
        """A user may well forget to call the parent's."""

    def slots(self, shape):
        return self.declared or {"a": Slot("tangent"), "b": Slot("free", shape=(2,))}

    def direction(self, g, state, context):
        return self.answer(g, state)


def test_nan_in_any_slot_is_caught(either_path):
    rule = Answering(Sphere(3), lambda g, state: (g, {"a": g, "b": state["b"] / 0}))
    x = Sphere(3).random_point()
    with pytest.raises(NonFiniteError) as caught:
        rule.check(*rule.step(0.1, x, torch.ones(3)))
    same((caught.value.x, caught.value.state["a"]), (x, torch.zeros(3)))


def test_a_rule_cannot_swallow_an_infinite_gradient(either_path):
    rule = Answering(Euclidean(1), lambda g, state: (g.sign(), state), nonfinite="skip")
    x, state = rule.step(0.1, torch.zeros(1), torch.tensor([math.inf]))
    assert (x.item(), state["skipped"]) == (0, 1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"answer": lambda g, s: g}, TypeError, "a direction and a dict of slots, got a Tensor"),
        ({"answer": lambda g, s: (g, {})}, ValueError, r"the slots \['a', 'b'\], got \[\]"),
        ({"answer": lambda g, s: (g[:1], s)}, ValueError, r"direction of shape \(3,\), got \(1,\)"),
        ({"answer": lambda g, s: (g, s | {"b": g})}, ValueError, r"'b' of shape \(2,\)"),
        ({"answer": lambda g, s: (g.numpy(), s)}, TypeError, "as a tensor, got a ndarray"),
        ({"answer": lambda g, s: (1j * g, s)}, TypeError, "with real entries"),
        ({"declared": {"a": "tangent"}}, TypeError, "slots must return a dict of manopt.Slot"),
        ({"declared": {"step": Slot("free")}}, ValueError, "other than.*got 'step'"),
    ],
)
def test_a_faulty_rule_is_told_so_before_anything_moves(options, error, message):
    with pytest.raises(error, match=message):
        Answering(Sphere(3), **options).step(0.1, torch.eye(3)[0], torch.ones(3))
    weights = [nn.Parameter(torch.ones(3)) for _ in range(2)]
    groups = [{"params": weights[:1]}, {"params": weights[1:], **options}]
    optimizer = RiemannianOptimizer(groups, Answering, answer=lambda g, state: (g, state))
    for weight in weights:
        weight.grad = torch.ones(3)
    with pytest.raises(error, match=message):
        optimizer.step()
    same(torch.cat(weights).data, torch.ones(6))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: Slot("vector"), ValueError, "kind of a Slot must be one of"),
        (lambda w: Slot("moment", (2,)), ValueError, "only a 'free' Slot takes a shape"),
        (lambda w: Slot("free", 2), TypeError, "must be a tuple"),
        (lambda w: RiemannianOptimizer(w, Lion(Sphere(2))), TypeError, "must be a Stepper class"),
        (lambda w: RiemannianOptimizer(w, 0.01), TypeError, "must be a Stepper class"),
        (lambda w: RiemannianOptimizer(w, torch.optim.SGD), TypeError, "must be a Stepper class"),
        (lambda w: RiemannianOptimizer(w, lambda manifold: 1), TypeError, "must build a manopt"),
        (lambda w: RiemannianOptimizer(w, Lion, betas=1), ValueError, "'beta'.*got 'betas'"),
    ],
)
def test_wrong_calls_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call([torch.ones(2)])


@pytest.mark.parametrize("name", ["GradientDescent", "Momentum", "RMSProp", "Adam"])
def test_the_built_in_rules_use_no_private_member_of_a_stepper(name):
    tree = ast.parse(inspect.getsource(getattr(manopt, name)))
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    assert "direction" in own
    assert not {a for a in used | own if not a.endswith("__")} & {
        a for a in dir(manopt.Stepper) if a.startswith("_")
    }


@pytest.mark.slow
@pytest.mark.parametrize("rule", [Lion, Shampoo, InPlace])
def test_compiled_steps_agree_with_eager_ones(rule, compiler):
    stepper, x = rule(Stiefel(4, 2)), Stiefel(4, 2).random_point(dtype=F64)
    close(*(stepper.many_steps(0.02, 9, torch.cos, x, compile=c) for c in (True, False)), 1e-10)
    ends = []
    for compile in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), manopt.nn.orthogonal(nn.Linear(8, 3).double()))
        ends.append(train(model, RiemannianOptimizer(model, rule, 0.02, compile=compile)))
    close(*ends, 1e-10)
