"""Stored pickles open and go on as they would have; new ones hold no caches."""

import io
import json
import math
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import MANIFOLDS, close, each, over

import manopt

FIXTURES = Path(__file__).parent / "fixtures"
OBJECTS = torch.load(FIXTURES / "objects_v1.pt", weights_only=False)
MODELS = torch.load(FIXTURES / "models_v1.pt", weights_only=True)
ADDITIONS = torch.load(FIXTURES / "additions_v1.pt", weights_only=False)
SECOND = torch.load(FIXTURES / "release_9dfff68.pt", weights_only=False)
CHECKPOINTED = ADDITIONS["runs"] + SECOND["runs"]
LAYERS = ADDITIONS["models"] | {f"9dfff68 {name}": a for name, a in SECOND["models"].items()}


@pytest.mark.parametrize("run", OBJECTS["runs"] + CHECKPOINTED, ids=lambda run: run["repr"][:70])
def test_a_pickled_stepper_and_manifold_go_on(run):
    stepper, x = run["stepper"], run["x"]
    measure = f", measure={stepper.measure!r}" if isinstance(stepper, manopt.Langevin) else ""
    assert repr(stepper).replace(measure, "", 1) == run["repr"]
    assert stepper.manifold.contains(x)
    y, state = stepper.step(0.05, x, each(torch.sin, x), run["state"])
    close(y, run["next"][0])
    # One more step from either state shows that the two mean the same.
    close(*(stepper.step(0.05, y, y, given)[0] for given in (state, run["next"][1])))


@over(MANIFOLDS)
def test_a_new_pickle_holds_no_cache(manifold):
    stepper, x = manopt.Adam(manifold), manifold.random_point()
    unused = pickle.dumps(stepper, 2)
    expected = stepper.step(0.1, x, x)
    assert len(pickle.dumps(stepper, 2)) == len(unused)
    named = [name.split() for code, name, _ in pickletools.genops(unused) if code.name == "GLOBAL"]
    ours = {name for module, name in named if module.startswith("manopt")}
    assert ours <= {*manopt.__all__, "Matrix", "SparseMatrix"}
    close(pickle.loads(unused).step(0.1, x, x), expected, 0)


def test_a_matrix_survives_torchs_older_file_format():
    manifold = manopt.Stiefel(2, 1, B=[[2, 1], [1, 2]])
    torch.save(manifold, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False) == manifold


class Slotted(manopt.Manifold):
    __slots__ = ("dim", "shape")

    def project(self, a):
        return a

    def to_tangent(self, x, a):
        return a


def test_a_users_manifold_with_slots_and_a_cycle():
    manifold, x = Slotted(), torch.ones(2)
    manifold.shape, manifold.dim = (2,), 2
    manifold.stepper = manopt.GradientDescent(manifold)
    twin = pickle.loads(pickle.dumps(manifold))
    close(twin.stepper.step(0.5, x, x)[0], x / 2)


def test_a_stepper_that_was_just_unpickled_compiles(compiler):
    stepper, x = manopt.Adam(manopt.Stiefel(3, 3)), torch.eye(3)
    step = torch.compile(pickle.loads(pickle.dumps(stepper)).step, fullgraph=True, backend="eager")
    close(step(0.1, x, x.cos().triu())[0], stepper.step(0.1, x, x.cos().triu())[0], 1e-6)


def test_pickled_functions_still_work():
    assert [OBJECTS["schedule"](i) for i in (0, 2, 7)] == pytest.approx([0.05, 0.1, 0.05])
    close(OBJECTS["gradient"](torch.zeros(2)), torch.ones(2))


@pytest.mark.parametrize("run", CHECKPOINTED, ids=lambda run: run["repr"][:70])
def test_a_checkpoint_goes_on(run, tmp_path):
    (path := tmp_path / "run.pt").write_bytes(run["checkpoint"].numpy().tobytes())
    stepper, x, state = manopt.load(path)
    assert stepper == run["stepper"]
    close(stepper.step(0.05, x, x.sin(), state)[0], run["next"][0])


@pytest.mark.parametrize("stored", [ADDITIONS["chain"], SECOND["chain"]])
def test_pickled_samples_are_whole(stored):
    close(stored["result"].samples, stored["samples"], 0)
    close(stored["result"].acceptance, stored["acceptance"], 0)


@pytest.mark.parametrize("name", SECOND["results"])
def test_a_pickled_result_is_whole(name):
    stored = dict(SECOND["results"][name])
    result = stored.pop("result")
    for field, value in stored.items():
        own = getattr(result, field, None)
        assert own is None if value is None else torch.equal(own, value)
    assert len(result.history) == result.iterations.max() + 1
    assert "Converged" in repr(result)


def test_pickled_losses_and_penalties_still_work():
    square = torch.tensor(16.0)
    expected = [12, 4 * math.log(5), 3.2]
    assert [loss(square).item() for loss in SECOND["losses"]] == pytest.approx(expected)
    x = torch.tensor([[3.0, 4.0]])
    assert [penalty.value(x).sum().item() for penalty in SECOND["penalties"]] == [14, 10]


def opened(stored):
    return torch.load(io.BytesIO(stored["file"].numpy().tobytes()), weights_only=False)


def stepped(optimizer):
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for weight in weights:
        weight.grad = (weight.detach() + 1).sin()
    optimizer.step()
    return [weight.detach() for weight in weights]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("by_state_dict", [False, True])
def test_a_whole_model_and_its_optimizer_train_on(name, by_state_dict):
    stored, (model, optimizer) = MODELS[name], opened(MODELS[name])
    if by_state_dict:
        optimizer.load_state_dict(stored["state_dict"])
    allowed = 0.01 if name == "bfloat16" else 1e-12
    close(stepped(optimizer), stored["next"], allowed)
    assert optimizer.skipped == stored["skipped"]
    distances = manopt.nn.check(model)
    assert len(distances) == 7
    assert max(distances.values()) < 2 * allowed


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("by_state_dict", [False, True])
def test_stored_layers_train_on(name, by_state_dict):
    stored = LAYERS[name]
    model, optimizer = opened(stored)
    assert manopt.nn.constraints(model) == json.loads(stored["constraints"])
    if by_state_dict:
        stepped(optimizer)
        model.load_state_dict(stored["weights"])
        optimizer.load_state_dict(stored["state_dict"])
    stepped(optimizer)
    close(model(stored["input"]), stored["next"])


def test_a_pickled_average_goes_on():
    model, average = opened(SECOND["average"])
    average.update_parameters(model)
    close(dict(average.state_dict()), dict(SECOND["average"]["next"]))


@pytest.mark.slow
def test_old_pickles_open_in_a_process_that_has_not_imported_the_library():
    program = "import torch; torch.load('fixtures/objects_v1.pt', weights_only=False)"
    subprocess.run([sys.executable, "-c", program], cwd=FIXTURES.parent, check=True)
