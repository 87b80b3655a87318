"""Hugging Face's and Lightning's trainers take the steps of a loop that is written by hand.

The frameworks take seconds to import, so only fixtures and tests do that.
"""

import copy
import re
import runpy
from pathlib import Path

import pytest
import torch
from support import close, same
from torch import nn
from torch.optim.swa_utils import AveragedModel

import manopt
from manopt.optim import RiemannianAdamW

pytestmark = [
    pytest.mark.slow,
    # The frameworks' advice on workers and folders, and their own deprecations.
    pytest.mark.filterwarnings("ignore:::lightning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:.*pin_memory"),
]
RATE = 0.02


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def adamw(params):
    return RiemannianAdamW(params, RATE)


def by_hand(model, optimizer, losses, dtype, clip, scaler=None, after=lambda: None):
    """Accumulates two of the functions `losses` a step. Gives the norms that `clip` returned."""
    scaler, norms = scaler or torch.amp.GradScaler("cpu", enabled=False), []
    for pair in zip(losses[::2], losses[1::2], strict=True):
        optimizer.zero_grad()
        for loss in pair:
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                value = loss()
            scaler.scale(value / 2).backward()
        scaler.unscale_(optimizer)
        norms.append(clip(model.parameters()))
        scaler.step(optimizer)
        scaler.update()
        after()
    return torch.stack(norms)


def clipping(limit, clip=nn.utils.clip_grad_norm_):
    return lambda parameters: clip(parameters, limit)


def polar(a):
    u, _, vh = torch.linalg.svd(a, full_matrices=False)
    return u @ vh


def alignment(base, **methods):
    """A model whose loss is that of a Procrustes problem, and the answer."""
    a = torch.randn(6, 3, generator=torch.Generator().manual_seed(0)) / 6

    def forward(self, labels=None):
        return {"loss": -(a * self.weight).sum()}

    model = type("Alignment", (base,), {"forward": forward, **methods})()
    model.weight = nn.Parameter(a + 0.1)
    return manopt.nn.orthogonal(model), polar(a)


def test_the_recipes_of_the_manual():
    page = Path(__file__).parents[1] / "docs" / "frameworks.md"
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    Path("page.py").write_text("\n".join(blocks), "utf-8")
    names = runpy.run_path("page.py", run_name="__main__")
    assert names["trainer"].global_step == 8


# Hugging Face.

LORA = {"*.lora_A.*.weight": "orthogonal"}
TOKENS = torch.randint(32, (24, 8), generator=torch.Generator().manual_seed(0))


def llama():
    import transformers

    if not Path("base").exists():
        torch.manual_seed(0)
        sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16}
        config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
        transformers.LlamaForCausalLM(config).save_pretrained("base")
    return transformers.AutoModelForCausalLM.from_pretrained("base")


def lora(seed=0):
    import peft

    base = llama()
    torch.manual_seed(seed)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    return manopt.nn.apply_constraints(model, LORA)


def hugging_face(model, make=adamw, bf16=False, folder="run", **more):
    """Six steps of two batches of two rows, in order."""
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        max_grad_norm=0.01,
        weight_decay=0.01,
        bf16=bf16,
        use_cpu=True,
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    optimizers = (make and make(model), None)
    return transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers, **more)


def language_model_by_hand(model, dtype=None, after=lambda: None, make=adamw):
    optimizer = make(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 6)
    losses = [lambda rows=rows: model(rows, labels=rows)["loss"] for rows in TOKENS.split(2)]
    norms = by_hand(
        model, optimizer, losses, dtype, clipping(0.01), after=lambda: (schedule.step(), after())
    )
    assert norms.min() > 0.01
    return model.state_dict()


@pytest.mark.parametrize("bf16", [False, True])
def test_orthogonal_lora_trains_and_resumes(bf16):
    model = lora()
    same(model(TOKENS).logits, llama()(TOKENS).logits)
    start = copy.deepcopy(model.state_dict())
    hugging_face(model, bf16=bf16).train()
    close(
        model.state_dict(), language_model_by_hand(lora(), torch.bfloat16 if bf16 else None), 1e-5
    )
    factors = {name: a for name, a in model.state_dict().items() if "lora_A" in name}
    assert len(factors) == 2
    for name, a in factors.items():
        close(a @ a.T, torch.eye(4), 1e-5)
        assert (a - start[name]).abs().max() > RATE

    resumed = lora(seed=1)
    hugging_face(resumed, bf16=bf16, folder="other").train("run/checkpoint-3")
    same(resumed.state_dict(), model.state_dict())


def test_the_trainer_builds_our_optimizer():
    recipe = (RiemannianAdamW, {"lr": RATE})
    hugging_face(model := lora(), None, optimizer_cls_and_kwargs=recipe).train()
    close(model.state_dict(), language_model_by_hand(lora()), 1e-5)


@pytest.mark.parametrize("bf16", [False, True])
def test_the_trainers_own_optimizer_trains_and_resumes(bf16):
    trainer = hugging_face(model := lora(), None, bf16)
    trainer.args.learning_rate = RATE
    trainer.train()
    assert isinstance(trainer.optimizer.optimizer, torch.optim.AdamW)
    assert max(manopt.nn.check(model).values()) < 1e-5
    ours = language_model_by_hand(lora(), torch.bfloat16 if bf16 else None)
    for name, start in lora().state_dict().items():
        assert (model.state_dict()[name] - ours[name]).norm() <= 0.15 * (start - ours[name]).norm()

    hugging_face(resumed := lora(seed=1), None, bf16, "other").train("run/checkpoint-3")
    same(resumed.state_dict(), model.state_dict())


@pytest.mark.parametrize("options", [{}, {"optim": "adafactor"}], ids=["default", "adafactor"])
def test_the_trainers_own_optimizer_finds_a_known_optimum(options):
    import transformers

    model, optimum = alignment(nn.Module)
    arguments = transformers.TrainingArguments(
        "run", max_steps=300, learning_rate=0.05, weight_decay=0.1, use_cpu=True, **options
    )
    transformers.Trainer(model, arguments, train_dataset=[{"labels": 0}] * 8).train()
    close(model.weight.data, optimum, 1e-4)


def adapter_from(path):
    import peft

    return peft.PeftModel.from_pretrained(llama(), path, is_trainable=True)


def whole_llama():
    model = manopt.nn.apply_constraints(llama(), {"*.o_proj.weight": "orthogonal"})
    model.config.constraints = manopt.nn.constraints(model)
    return model


@pytest.mark.parametrize("whole", [False, True], ids=["adapter", "whole"])
def test_from_pretrained_needs_its_constraints_again(whole):
    import transformers

    def load():
        read = transformers.AutoModelForCausalLM.from_pretrained if whole else adapter_from
        return read("run/checkpoint-3")

    hugging_face(model := whole_llama() if whole else lora()).train()
    with pytest.raises(ValueError, match=r"has no constraint.*apply_constraints"):
        hugging_face(load(), folder="other").train("run/checkpoint-3")
    resumed = load()
    manopt.nn.apply_constraints(resumed, resumed.config.constraints if whole else LORA)
    hugging_face(resumed, folder="other").train("run/checkpoint-3")
    same(resumed.state_dict(), model.state_dict())


def test_the_queries_and_keys_of_gpt2_lie_side_by_side():
    import transformers

    config = transformers.GPT2Config(vocab_size=32, n_embd=6, n_layer=1, n_head=2, n_positions=8)
    model = transformers.GPT2LMHeadModel(config)
    layer = model.transformer.h[0].attn.c_attn
    values = layer(torch.eye(6))[:, 12:]
    entry = {"type": "orthogonal", "blocks": 3, "which": [0, 1], "dim": 1}
    manopt.nn.apply_constraints(model, {"*.c_attn.weight": entry})
    same(layer(torch.eye(6))[:, 12:], values)
    hugging_face(model).train()
    q, k, _ = (layer(torch.eye(6)) - layer.bias).detach().split(6, 1)
    close([q @ q.T, k @ k.T], [torch.eye(6)] * 2, 1e-5)
    assert manopt.nn.constraints(model) == {"transformer.h.0.attn.c_attn.weight": entry}


def test_averaging_adapters_in_a_callback():
    import transformers

    class Averaging(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            average.update_parameters(model)

    model, twin, history = lora(), lora(), []
    average = AveragedModel(model, multi_avg_fn=manopt.nn.multi_avg_fn(model))
    hugging_face(model, callbacks=[Averaging()]).train()
    language_model_by_hand(twin, after=lambda: history.append(copy.deepcopy(twin.state_dict())))
    close_to_the_mean(average.module, history, None)


def close_to_the_mean(model, history, decay):
    """A constrained weight is near the projection of the plain average, and so is any mean."""
    constrained = manopt.nn.check(model)
    assert max(constrained.values()) < 1e-5
    for name, weight in model.state_dict().items():
        mean = history[0][name]
        for count, weights in enumerate(history[1:], 2):
            mean = mean.lerp(weights[name], 1 / count if decay is None else 1 - decay)
        if name in constrained:
            assert (weight - polar(mean)).norm() < 0.03 * (weight - history[-1][name]).norm()
        else:
            close(weight, mean, 1e-5)


def hyperbolic_model(space):
    import transformers

    class Config(transformers.PretrainedConfig):
        model_type = "hyperbolic"

    class Model(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            manifold = space(4, manopt.Curvature(0.5))
            self.table = manopt.nn.HyperbolicEmbedding(32, manifold)
            self.linear = manopt.nn.HyperbolicLinear(manifold, manifold)
            self.head = manopt.nn.HyperbolicLogits(manifold, 32)
            self.post_init()
            self.table.reset_parameters()

        def forward(self, input_ids, labels):
            logits = self.head(self.linear(self.table(input_ids)))
            return {"loss": nn.functional.cross_entropy(logits.mT, labels.roll(1, 1))}

    torch.manual_seed(0)
    return Model(Config())


@pytest.mark.parametrize("space", [manopt.PoincareBall, manopt.Lorentz])
def test_layers_that_share_a_curvature_train_save_and_resume(space):
    def make(model):
        return RiemannianAdamW(model, RATE)

    hugging_face(model := hyperbolic_model(space), make, bf16=True).train()
    expected = language_model_by_hand(hyperbolic_model(space), torch.bfloat16, make=make)
    close(model.state_dict(), expected, 1e-5)
    assert abs(model.head.curvature().item() - 0.5) > 0.01

    model.save_pretrained("trained")
    loaded = type(model).from_pretrained("trained")
    same(loaded(TOKENS, TOKENS), model(TOKENS, TOKENS))
    assert loaded.table.manifold.c is loaded.linear.out_curvature is loaded.head.curvature
    assert manopt.nn.constraints(loaded) == manopt.nn.constraints(model)

    resumed = type(model).from_pretrained("run/checkpoint-3")
    hugging_face(resumed, make, bf16=True, folder="other").train("run/checkpoint-3")
    same(resumed.state_dict(), model.state_dict())


# Lightning.

INPUTS = torch.randn(32, 6, generator=torch.Generator().manual_seed(0))
BATCHES = [(x, x[:, :3].argmax(1)) for x in INPUTS.split(4)]


def classifier(constrained=True, make=adamw, seed=0, **methods):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(seed)
            self.layers = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
            if constrained:
                manopt.nn.orthogonal(self.layers[0])

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

        def configure_optimizers(self):
            return make(self.parameters())

    return type("Classifier", (Classifier,), methods)()


def overflowing_scaler():
    return torch.amp.GradScaler("cpu", init_scale=2.0**21)


def fit(model, dtype=None, epochs=3, resume=None, callbacks=()):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    precision = {"precision": "bf16-mixed" if dtype else "32-true"}
    if dtype == torch.float16:  # Asked for by name on a CPU, it would become bfloat16.
        precision = {"plugins": MixedPrecision("16-mixed", "cpu", overflowing_scaler())}
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        gradient_clip_val=0.1,
        accumulate_grad_batches=2,
        callbacks=[*callbacks],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **precision,
    )
    trainer.fit(model, torch.utils.data.DataLoader(BATCHES, None), ckpt_path=resume)
    return trainer


def classifier_by_hand(dtype=None, clip=nn.utils.clip_grad_norm_, epochs=3):
    """The weights after each step."""
    model, history = classifier(), []
    losses = [lambda batch=batch: model.training_step(batch) for batch in BATCHES] * epochs
    scaler = overflowing_scaler() if dtype == torch.float16 else None

    def note():
        history.append(copy.deepcopy(model.state_dict()))

    norms = by_hand(model, adamw(model), losses, dtype, clipping(0.1, clip), scaler, note)
    assert (norms[-6:] > 0.1).all()
    assert norms.isfinite().all() == (scaler is None)
    return history


mixed = pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=["bf16", "16"])


@mixed
def test_mixed_precision_with_clipping_trains_and_resumes(half):
    fit(model := classifier(), half)
    same(model.state_dict(), classifier_by_hand(half)[-1])
    assert manopt.nn.check(model)["layers.0.weight"] < 1e-5

    fit(classifier(), half, epochs=2).save_checkpoint("half.ckpt")
    fit(resumed := classifier(seed=1), half, resume="half.ckpt")
    same(resumed.state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="has no constraint"):
        fit(classifier(constrained=False), half, resume="half.ckpt")


@mixed
def test_plain_weights_train_as_with_torchs_adamw(half):
    fit(ours := classifier(False), half)
    fit(theirs := classifier(False, lambda params: torch.optim.AdamW(params, RATE)), half)
    close(ours.state_dict(), theirs.state_dict(), 1e-4)


def test_clipping_by_hand_gets_unscaled_gradients():
    def clip(self, optimizer, gradient_clip_val, gradient_clip_algorithm=None):
        manopt.nn.clip_grad_norm_(self, gradient_clip_val)

    fit(model := classifier(configure_gradient_clipping=clip), torch.float16)
    same(model.state_dict(), classifier_by_hand(torch.float16, manopt.nn.clip_grad_norm_)[-1])


@pytest.mark.parametrize("half", [None, torch.bfloat16, torch.float16])
def test_torchs_optimizer_finds_a_known_optimum_under_lightning(half):
    import lightning

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05, (0.5, 0.99), weight_decay=0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.85)]

    model, optimum = alignment(
        lightning.LightningModule,
        training_step=lambda self, batch: self()["loss"],
        configure_optimizers=configure_optimizers,
    )
    fit(model, half, epochs=40)
    close(model.weight.data, optimum, 1e-5)


@pytest.mark.parametrize("decay", [None, 0.8])
def test_weight_averaging_stays_on_the_manifold_and_resumes(decay):
    from lightning.pytorch.callbacks import Callback, WeightAveraging

    class Saving(Callback):
        def on_train_epoch_end(self, trainer, _):
            trainer.save_checkpoint(f"{trainer.current_epoch}.ckpt")

    def run(model, *callbacks, resume=None):
        averaging = WeightAveraging(multi_avg_fn=manopt.nn.multi_avg_fn(model, decay))
        fit(model, resume=resume, callbacks=[averaging, *callbacks])
        return model

    model = run(classifier(), Saving())
    close_to_the_mean(model, classifier_by_hand(), decay)
    same(run(classifier(seed=1), resume="0.ckpt").state_dict(), model.state_dict())
    same(type(model).load_from_checkpoint("2.ckpt").state_dict(), model.state_dict())


def test_lightnings_own_moving_average():
    from lightning.pytorch.callbacks import EMAWeightAveraging

    fit(model := classifier(), callbacks=[EMAWeightAveraging(decay=0.8)])
    close_to_the_mean(model, classifier_by_hand(), 0.8)


def test_stochastic_weight_averaging():
    from lightning.pytorch.callbacks import StochasticWeightAveraging

    # It averages the weights with which each epoch starts, here from the second on.
    fit(model := classifier(), epochs=4, callbacks=[StochasticWeightAveraging(RATE, 2)])
    first, second, third = (own["layers.0.weight"] for own in classifier_by_hand()[3::4])
    close(model.layers[0].weight.data, polar(2 * polar(first + second) + third), 1e-5)


def test_stochastic_weight_averaging_renews_the_mean_of_spd_matrices():
    from lightning.pytorch.callbacks import StochasticWeightAveraging

    def matrices(inputs):
        return torch.diag_embed(inputs.exp())

    def training_step(self, batch):
        return self.layers(self.norm(matrices(batch[0]))).square().mean()

    model = classifier(False, RiemannianAdamW, training_step=training_step)
    model.norm = manopt.nn.SPDBatchNorm(6)
    fit(model, callbacks=[StochasticWeightAveraging(RATE, 2)])
    close(model.norm.running_mean, matrices(INPUTS.mean(0)), 1e-5)
    assert model.norm.momentum == 0.1
