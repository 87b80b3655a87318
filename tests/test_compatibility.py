"""What every later release must keep: the names that the manual shows, and what users stored.

`python tests/test_compatibility.py` adds what is new to the list of names. A signature that has
grown takes the place of its earlier form.
"""

import ast
import enum
import inspect
import json
import pickle
import re
from pathlib import Path

import pytest
import torch
from support import close, each

import manopt

HERE = Path(__file__).parent
NAMES = HERE / "public_names.txt"
MODULES = [
    "losses",
    "manifolds",
    "nn",
    "optim",
    "penalties",
    "plot",
    "samplers",
    "schedules",
    "solvers",
    "steppers",
    "diagnostics",
]
BUILT_BY_US = (manopt.Status, manopt.NonFiniteError, manopt.Problem)
BASES = (
    *(manopt.Manifold, manopt.Stepper, manopt.optim.RiemannianOptimizer),
    *(manopt.Solver, manopt.solvers.Stopping, manopt.Result),
)
PAGES = [page for page in (HERE.parent / "docs").glob("*.md") if page.stem != "architecture"]
CODE = re.findall(
    r"```.*?```|`[^`]+`", "".join(page.read_text("utf-8") for page in PAGES), re.DOTALL
)
WORDS = set(re.findall(r"\w+", " ".join(CODE)))


def is_shown(name, value):
    """Whether a page names this member, or the API reference does, which needs a docstring."""
    described = inspect.isroutine(value) or isinstance(value, property)
    return not name.startswith("_") and (name in WORDS or bool(described and value.__doc__))


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in bare if p.name != "self"]))


def members(cls):
    """The attributes of the class that the manual shows; common ones only at their base."""
    bases = [b for b in BASES if issubclass(cls, b) and cls is not b]
    ours = [base for base in cls.__mro__ if base.__module__.startswith("manopt")]
    names = {n for b in ours for n in (*vars(b), *inspect.get_annotations(b))}
    names |= {"shape", "dim"} if cls is manopt.Manifold else set()
    common = {name for base in bases for name in (*dir(base), *inspect.get_annotations(base))}
    for name in sorted(names - common):
        if is_shown(name, value := getattr(cls, name, None)):
            detail = f" = {value.value}" if isinstance(value, enum.Enum) else ""
            yield name + (signature(value) if inspect.isroutine(value) else detail)


def public_names():
    seen = set()
    for module in (manopt, *(getattr(manopt, name) for name in MODULES)):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            described = callable(value) and value not in seen
            seen.add(value)
            yield path + (signature(value) if described and value not in BUILT_BY_US else "")
            if described and inspect.isclass(value):
                yield from (f"{path}.{member}" for member in members(value))


def parameters(line):
    """The positional parameters of a listed signature, and all parameters with their defaults."""
    text = re.sub(r"<[^<>]*>", lambda shown: repr(shown[0]), line[line.index("(") :])
    found = ast.parse(f"def f{text}: pass").body[0].args
    positional = [a.arg for a in found.posonlyargs + found.args]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = positional + [a.arg for a in found.kwonlyargs]
    every = {
        name: value and ast.unparse(value) for name, value in zip(names, defaults, strict=True)
    }
    every |= {stars: "" for stars, rest in (("*", found.vararg), ("**", found.kwarg)) if rest}
    return positional, every, {a.arg for a in found.posonlyargs}


def extends(new, old):
    """Whether every call that fits the line `old` means the same under the line `new`."""
    if new == old or "(" not in old or new.partition("(")[:2] != old.partition("(")[:2]:
        return new == old
    (order, every, nameless), (old_order, old_every, old_nameless) = map(parameters, (new, old))
    return (
        (order if "*" in old_every else order[: len(old_order)]) == old_order
        and nameless <= old_nameless
        and all(name in every and was in (None, every[name]) for name, was in old_every.items())
        and all(default is not None for name, default in every.items() if name not in old_every)
    )


def test_every_listed_name_and_signature_still_works():
    current = list(public_names())
    listed = NAMES.read_text("utf-8").splitlines()
    assert [old for old in listed if not any(extends(new, old) for new in current)] == []


def test_every_public_name_and_signature_is_listed():
    assert set(public_names()) - set(NAMES.read_text("utf-8").splitlines()) == set()


@pytest.mark.parametrize(
    ("old", "new", "compatible"),
    [
        ("f(a)", "f(a, b=None)", True),
        ("f(a, b)", "f(a, b=1)", True),
        ("f(a, *, c=1, **rest)", "f(a, *, b=<factory>, c=1, **rest)", True),
        ("f(a, *, b=1)", "f(a, b=1, *more, **rest)", True),
        ("f(a)", "g(a)", False),
        ("f(a)", "f", False),
        ("f", "f()", False),
        ("f(a)", "f(b)", False),
        ("f(a)", "f(a, /)", False),
        ("f(a)", "f(a, b)", False),
        ("f(a)", "f(a, *, b)", False),
        ("f(a, b)", "f(b, a)", False),
        ("f(a, b=1)", "f(a)", False),
        ("f(a, b=1)", "f(a, b)", False),
        ("f(a, b=1)", "f(a, b=2)", False),
        ("f(a, b=1)", "f(a, *, b=1)", False),
        ("f(a, b=1)", "f(a, c=0, b=1)", False),
        ("f(*sizes)", "f(a=1, *sizes)", False),
        ("f(a, **rest)", "f(a)", False),
        ("Status.A = 1", "Status.A = 2", False),
    ],
)
def test_an_extension_is_told_from_a_break(old, new, compatible):
    assert extends(new, old) == compatible


CONFIGS = json.loads((HERE / "fixtures" / "configs_v1.json").read_text("utf-8"))


@pytest.mark.parametrize("call", CONFIGS)
def test_a_stored_config_gives_the_same_object(call):
    expected = eval(call, dict(vars(manopt)))
    base = manopt.Stepper if isinstance(expected, manopt.Stepper) else manopt.Manifold
    assert base.from_config(CONFIGS[call]) == expected


def test_the_stored_configs_cover_every_class():
    kinds = [getattr(manopt, name) for name in manopt.__all__]
    bases = (manopt.Manifold, manopt.Stepper)
    names = {
        k.__name__ for k in kinds if inspect.isclass(k) and issubclass(k, bases) and k not in bases
    }
    assert names == {config["type"] for config in CONFIGS.values()}


def test_a_stored_run_on_every_kind_of_manifold_goes_on_as_it_would_have():
    """This pins the coordinates in which each manifold keeps its momentum."""
    stepper, x, state = manopt.load(HERE / "fixtures" / "catalogue_v1.pt")
    _, *expected = manopt.load(HERE / "fixtures" / "catalogue_next_v1.pt")
    close(stepper.step(0.05, x, [a.sin() for a in x], state), tuple(expected), 1e-10)


def test_a_product_and_its_stepper_pickled_before_weights_go_on_as_they_would_have():
    stored = pickle.loads((HERE / "fixtures" / "product_v1.pickle").read_bytes())
    stepper, x, state = stored["stepper"], stored["x"], stored["state"]
    inner = manopt.Product((manopt.Euclidean(2), manopt.Positive(2)))
    expected = manopt.Product({"u": manopt.Sphere(3), "rest": inner})
    assert len({stepper.manifold, expected}) == 1
    assert stepper.manifold.weights == {"u": 1, "rest": 1}
    assert (repr(stepper.manifold), expected.to_config()) == (stored["repr"], stored["config"])
    y, state = stepper.step(0.05, x, each(torch.cos, x), state)
    assert bytes(state.pop("geometry").tolist()).startswith(b"Sphere; Euclidean; Positive")
    close((y, state), stored["next"])


def stored_model():
    model = torch.nn.ModuleList([torch.nn.Linear(3, 2), torch.nn.Embedding(2, 2)]).double()
    manopt.nn.orthogonal(model[0])
    model[1].weight.data /= 100
    manopt.nn.constrain(model[1], "weight", manopt.PoincareBall(2, manopt.Curvature().double()))
    return model


def one_step(model, optimizer):
    for weight in model.parameters():
        weight.grad = (weight.detach() + 1).sin()
    optimizer.step()
    return dict(model.state_dict())


@pytest.mark.parametrize("name", ["RiemannianSGD", "RiemannianRMSprop", "RiemannianAdam"])
def test_stored_training_goes_on_as_it_would_have(name):
    stored = torch.load(HERE / "fixtures" / "training_v1.pt", weights_only=True)[name]
    model = stored_model()
    model.load_state_dict(stored["model"])
    optimizer = getattr(manopt.optim, name)(model)
    optimizer.load_state_dict(stored["optimizer"])
    close(one_step(model, optimizer), stored["next"], 1e-10)


if __name__ == "__main__":
    known = NAMES.read_text("utf-8").splitlines() if NAMES.exists() else []
    current = set(public_names())
    broken = {old for old in known if not any(extends(new, old) for new in current)}
    NAMES.write_text("\n".join(sorted(current | broken)) + "\n", "utf-8")
