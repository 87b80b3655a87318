"""The optimizers that stand in for torch's Muon and AdamW."""

import copy
import io
import math
import pickle

import pytest
import torch
from support import F64, close, same
from torch import nn

import manopt
from manopt.nn import orthogonal, unit_norm
from manopt.optim import RiemannianAdam, RiemannianAdamW, RiemannianMuon, RiemannianSGD

slow = pytest.mark.slow
both = pytest.mark.parametrize("kind", [RiemannianMuon, RiemannianAdamW])


def twins(*shapes, **like):
    weights = [nn.Parameter(torch.randn(shape, **like)) for shape in shapes]
    return weights, copy.deepcopy(weights)


def step_alike(first, second, steps=3, scale=1.0):
    for _ in range(steps):
        for a, b in zip(*(o.param_groups[0]["params"] for o in (first, second)), strict=True):
            a.grad = scale * torch.randn_like(a)
            b.grad = a.grad.clone()
        first.step()
        second.step()


def network():
    torch.manual_seed(1)
    return nn.Sequential(
        nn.Conv1d(2, 4, 3),
        nn.Flatten(),
        nn.LayerNorm(8),
        manopt.nn.orthogonal(nn.Linear(8, 3)),
        nn.PReLU(),
        manopt.nn.unit_norm(nn.Linear(3, 2)),
    )


def train(model, optimizer, steps, scheduler=None):
    data = torch.randn(32, 2, 4, generator=torch.Generator().manual_seed(0)).to(model[0].weight)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (model(data) - data[..., 0]).square().mean()
        loss.backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return loss


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.5, "weight_decay": 0.5},
        {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "ns_coefficients": (2, -1.5, 0.5)},
        {"eps": 10.0},
    ],
)
@pytest.mark.parametrize(("rough", "atol"), [(True, 1e-6), (False, 0.02)])
def test_plain_matrices_step_as_in_torchs_muon(options, rough, atol):
    ours, theirs = twins((12, 4), (4, 12), (4, 12), (1, 5))
    optimizer = RiemannianMuon(ours, 0.1, ns_bfloat16=rough, **options)
    step_alike(optimizer, torch.optim.Muon(theirs, 0.1, **options))
    close(ours, theirs, atol)


def test_the_iteration_is_torchs_polynomial_of_the_singular_values(device, either_path):
    (weight,), (old,) = twins((6, 2, 2), dtype=torch.complex128, device=device)
    weight.grad = torch.randn_like(weight)
    RiemannianMuon([weight], 0.1).step()
    left, s, right = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
    s = s / s.norm()
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    close(weight, 0.99 * old - 0.1 * (6 / 4) ** 0.5 * ((left * s) @ right).view(6, 2, 2))


def test_biases_and_scalars_move_by_the_rate_an_entry(either_path):
    ours, old = twins((5,), (3,), (), (0, 2), dtype=F64)
    for weight in ours:
        weight.grad = torch.randn_like(weight)
    manopt.optim.RiemannianOptimizer(ours, manopt.Muon, 0.1).step()
    for weight, before in zip(ours, old, strict=True):
        close(weight, before - 0.1 * weight.grad / weight.grad.square().mean().sqrt())


def test_a_wide_orthogonal_weight_turns_by_the_rate():
    layer = manopt.nn.orthogonal(nn.Linear(12, 2, bias=False, dtype=F64))
    old, layer.weight.grad = layer.weight.detach().clone(), torch.randn_like(layer.weight)
    RiemannianMuon(layer, 1e-4).step()
    close(torch.linalg.matrix_norm(layer.weight - old, 2).item(), 1e-4, 1e-8)


@pytest.mark.parametrize("adjustment", [None, "original", "match_rms_adamw"])
@pytest.mark.parametrize(
    ("shape", "bind", "options"),
    [
        ((96, 4), orthogonal, {}),
        ((4, 96), orthogonal, {}),
        ((96, 1), orthogonal, {"scale": 2.0}),
        ((96, 1, 2, 2), orthogonal, {}),
        ((4, 24, 2, 2), orthogonal, {}),
        ((144, 4), orthogonal, {"blocks": 3}),
        ((144, 4), orthogonal, {"blocks": 3, "which": [1]}),
        ((96, 8), orthogonal, {"blocks": 2, "dim": 1}),
        ((8, 48), orthogonal, {"blocks": 2}),
        ((4, 96), unit_norm, {}),
        ((96, 16), unit_norm, {}),
        ((96, 4), unit_norm, {"dim": 0}),
        ((4, 96), unit_norm, {"dim": 0}),
    ],
)
def test_a_constrained_weight_moves_as_far_as_in_torch(shape, bind, options, adjustment):
    layer = bind(nn.ParameterDict({"weight": torch.randn(shape, dtype=F64)}), **options)
    old, layer.weight.grad = layer.weight.detach().clone(), torch.randn_like(layer.weight)
    # An iteration that converges, where the default one leaves singular values of 0.7 to 1.2.
    given = {"ns_coefficients": (1.5, -0.5, 0), "ns_steps": 15, "adjust_lr_fn": adjustment}
    RiemannianMuon(layer, 1e-4, 0, **given).step()
    cut = options.get("blocks", 1), options.get("dim", 0)
    parts = (a.flatten(1).chunk(*cut) for a in (layer.weight.data - old, layer.weight.grad))
    for move, grad in zip(*parts, strict=True):
        plain = nn.Parameter(torch.zeros_like(grad))
        plain.grad = grad
        torch.optim.Muon([plain], 1e-4, 0, **given).step()
        assert move.norm().item() == pytest.approx(plain.norm().item(), rel=0.01)


@pytest.mark.parametrize("shape", [(32, 2), (2, 32)])
@pytest.mark.parametrize("adjusted", [True, False])
def test_the_unclamped_factor_is_that_of_the_weights_own_shape(shape, adjusted):
    layer = orthogonal(nn.Linear(*shape[::-1], bias=False, dtype=F64))
    old, layer.weight.grad = layer.weight.detach().clone(), torch.randn_like(layer.weight)
    options = {"adjust_lr_fn": "spectral_unclamped", "adjust_constrained": adjusted}
    RiemannianMuon(layer, 1e-5, **options).step()
    factor = math.sqrt(shape[0] / shape[1]) if adjusted else 1
    close(torch.linalg.matrix_norm(layer.weight - old, 2).item(), 1e-5 * factor, 1e-8)


def test_unit_columns_of_one_length_move_by_the_shape_of_their_own_weight():
    model = nn.ModuleList(unit_norm(nn.Linear(n, 8, False, dtype=F64), dim=0) for n in (2, 32))
    old = copy.deepcopy(model)
    for layer in model:
        layer.weight.grad = torch.randn_like(layer.weight)
    RiemannianMuon(model, 1e-5).step()
    for layer, before in zip(model, old, strict=True):
        close((layer.weight - before.weight).norm().item(), 1e-5 * math.sqrt(8), 1e-10)


def test_stored_options_without_the_switch_have_the_factor_only_if_they_are_torchs():
    layer = orthogonal(nn.Linear(2, 8, bias=False))
    earlier, optimizer = RiemannianMuon(layer), RiemannianMuon(layer)
    del earlier.defaults["adjust_constrained"], earlier.param_groups[0]["adjust_constrained"]
    for source, adjusted in [(earlier, False), (torch.optim.Muon(layer.parameters()), True)]:
        optimizer.load_state_dict(source.state_dict())
        assert optimizer.param_groups[0]["adjust_constrained"] is adjusted
    (copied := pickle.loads(pickle.dumps(earlier))).add_param_group({"params": torch.ones(2, 2)})
    assert [group["adjust_constrained"] for group in copied.param_groups] == [False, False]


def test_each_block_of_a_fused_weight_steps_as_a_layer_of_its_own():
    fused = manopt.nn.orthogonal(nn.Linear(3, 12, bias=False, dtype=F64), blocks=3, which=(0, 1))
    apart = [nn.Parameter(block.clone()) for block in fused.weight.detach().chunk(3)]
    fused.weight.grad = torch.randn_like(fused.weight)
    for weight, grad in zip(apart, fused.weight.grad.chunk(3), strict=True):
        weight.grad = grad.clone()
    RiemannianMuon(fused, 0.1).step()
    groups = [{"params": apart[:2], "manifold": manopt.Stiefel(4, 3)}, {"params": apart[2:]}]
    RiemannianMuon(groups, 0.1).step()
    close(fused.weight, torch.cat(apart), 1e-10)


def test_a_sparse_gradient_of_a_plain_embedding_steps_as_the_dense_one():
    (sparse,), (dense,) = twins((6, 3))
    optimizers = RiemannianMuon([sparse], 0.1), RiemannianMuon([dense], 0.1)
    for rows in ([0, 2, 2], [1, 5]):
        for weight, optimizer in zip((sparse, dense), optimizers, strict=True):
            optimizer.zero_grad()
            looked_up = nn.functional.embedding(torch.tensor(rows), weight, sparse=weight is sparse)
            looked_up.sin().sum().backward()
            optimizer.step()
    close(sparse, dense, 1e-5)


@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True, "weight_decay": 0.3}])
def test_plain_weights_step_as_in_torchs_adamw(options, device):
    ours, theirs = twins((3, 2), (4,), dtype=F64, device=device)
    step_alike(RiemannianAdamW(ours, 0.1, **options), torch.optim.AdamW(theirs, 0.1, **options))
    close(ours, theirs)


@both
@pytest.mark.parametrize(
    ("manifold", "x", "share"),
    [
        (manopt.SPD(2), 1e3 * torch.eye(2), 1),
        (manopt.SPD(2), 1e12 * torch.eye(2), 1),
        (manopt.SPD(2), 0.5 * torch.eye(2), 0.25),
        (manopt.SPD(2, metric="log-euclidean"), 1e3 * torch.eye(2), 1),
        (manopt.Lorentz(2), torch.tensor([math.cosh(12), math.sinh(12), 0]), 1),
        (manopt.PoincareBall(2), torch.tensor([0.5, 0]), (0.75 / 2) ** 2),
        (manopt.PoincareBall(2), torch.zeros(2), 0),
    ],
)
def test_decay_shrinks_a_point_no_faster_than_a_plain_weight(kind, manifold, x, share):
    weight = nn.Parameter(x.clone())
    weight.grad = torch.zeros_like(x)
    kind([{"params": [weight], "manifold": manifold}], lr=0.01, weight_decay=0.1).step()
    assert (weight - (1 - 1e-3 * share) * x).norm() <= 3e-6 * x.norm()


def test_adamw_leaves_decay_out_in_silence_where_it_has_no_meaning():
    models = [manopt.nn.orthogonal(nn.Linear(3, 4, bias=False))]
    models.append(copy.deepcopy(models[0]))
    step_alike(RiemannianAdamW(models[0]), RiemannianAdam(models[1]))
    same(models[0].weight, models[1].weight)
    with pytest.warns(UserWarning, match="weight_decay is left out"):
        RiemannianAdam(models[1], weight_decay=0.1)


@pytest.mark.parametrize(
    ("kind", "peer", "options"),
    [
        (RiemannianMuon, torch.optim.Muon, {"ns_bfloat16": True}),
        (RiemannianAdamW, torch.optim.AdamW, {}),
    ],
)
def test_defaults_and_state_are_torchs(kind, peer, options):
    ours, theirs = twins((5, 3))
    optimizer, other = kind(ours, **options), peer(theirs)
    assert other.defaults.items() <= optimizer.defaults.items()
    step_alike(peer(ours, 0.1), other := peer(theirs, 0.1))
    optimizer.load_state_dict(copy.deepcopy(other.state_dict()))
    step_alike(optimizer, other)
    close(ours, theirs, 1e-6)


def test_the_state_of_another_optimizer_is_refused():
    weights, _ = twins((2, 2))
    for source, target in [(RiemannianMuon, RiemannianSGD), (RiemannianSGD, RiemannianMuon)]:
        with pytest.raises(ValueError, match="another optimizer"):
            target(weights).load_state_dict(source(weights).state_dict())


@slow
@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        (RiemannianMuon, torch.float32),
        (RiemannianMuon, torch.half),
        (RiemannianAdamW, torch.bfloat16),
    ],
)
def test_a_whole_network_trains_under_a_scheduler(kind, precision, either_path):
    model = network().to(precision)
    optimizer = kind(model)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=61)
    assert train(model, optimizer, 1, scheduler) > 5 * train(model, optimizer, 59, scheduler)
    optimizer.check()
    assert max(manopt.nn.check(model).values()) < 20 * torch.finfo(precision).eps


@slow
@both
def test_a_run_resumes_exactly_from_its_state_and_from_a_pickle(kind):
    model, resumed = network(), network()
    train(model, optimizer := kind(model, 0.02), 3)
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    copies = pickle.loads(pickle.dumps((model, optimizer)))
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(weights)
    (fresh := kind(resumed)).load_state_dict(state)
    for pair in ((model, optimizer), (resumed, fresh), copies):
        train(*pair, 3)
        same(pair[0].state_dict(), model.state_dict())


@slow
@both
def test_the_meta_device_steps(kind):
    model = network().to("meta")
    train(model, optimizer := kind(model), 1)
    assert all(optimizer.state[weight]["step"].is_meta for weight in model.parameters())


@slow
def test_a_compiled_muon_steps_as_the_plain_one(compiler):
    ours, theirs = twins((4, 3))
    optimizer = RiemannianMuon(ours, 0.1, compile=True)
    step_alike(optimizer, RiemannianMuon(theirs, 0.1))  # Failing to compile would warn.
    close(ours, theirs, 1e-5)


@slow
@both
def test_hugging_faces_trainer_takes_the_class(kind, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=12, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=2,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config)
    query = manopt.nn.orthogonal(model.model.layers[0].self_attn.q_proj).weight
    start, ids = query.detach().clone(), torch.arange(12)
    arguments = transformers.TrainingArguments(
        str(tmp_path), max_steps=8, weight_decay=0.1, use_cpu=True, report_to=[],
        save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    before = model(ids[None], labels=ids[None]).loss
    transformers.Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": ids, "labels": ids}] * 8,
        optimizer_cls_and_kwargs=(kind, {"lr": 0.05}),
    ).train()
    assert model(ids[None], labels=ids[None]).loss < 0.8 * before
    close(query @ query.T, torch.eye(8), 1e-5)
    assert (query - start).abs().max() > 0.01
