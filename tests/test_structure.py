"""Imports point one way, and torch's private names stay in one module that can do without them."""

import ast
import graphlib
import importlib.util
import io
import re
from pathlib import Path

import pytest
import torch
from networks import OPTIMIZERS, network, train, trained
from support import F64, close

import manopt
from manopt.manifolds import _host, _torch
from manopt.manifolds._linalg.products import matmul

ROOT = Path(__file__).parent.parent
SOURCES = {
    ".".join(("manopt", *path.relative_to(top).with_suffix("").parts)): path.read_text("utf-8")
    for top, folder in ((ROOT / "manopt", ROOT / "manopt"), (ROOT, ROOT / "manifolds"))
    for path in folder.rglob("*.py")
}


def imported_by(name):
    """Counting imports within functions, and those for type checkers alone."""
    for node in ast.walk(ast.parse(SOURCES[name])):
        if isinstance(node, ast.ImportFrom) and node.level:
            relative = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(relative, name.rpartition(".")[0])
            for alias in node.names:
                own = f"{base}.{alias.name}"
                options = (own, f"{own}.__init__", base, f"{base}.__init__")
                yield next(option for option in options if option in SOURCES)


def test_no_import_circle():
    graph = {name: set(imported_by(name)) for name in SOURCES}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("manopt.manifolds.base") < order.index("manopt.steppers.base")
    geometry = [name for name in graph if name.startswith("manopt.manifolds.")]
    assert set().union(*map(graph.get, geometry)) <= set(geometry)


def test_private_names_of_torch_are_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|from torch\S* import .*\b_[A-Za-z]")
    assert [name for name, text in SOURCES.items() if private.search(text)] == [
        "manopt.manifolds._torch"
    ]


PRIVATE = re.findall(r"^(_[a-z_]+) = ", SOURCES["manopt.manifolds._torch"], re.MULTILINE)


@pytest.fixture
def public_only(monkeypatch):
    assert all(getattr(_torch, name) for name in PRIVATE if name != "_linear")
    for name in PRIVATE:
        monkeypatch.setattr(_torch, name, None)


def test_a_name_that_is_gone_is_none():
    assert _torch._find("torch._gone", "name") is _torch._find("torch", "_gone") is None


@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_training_on_public_names(name, either_path, request):
    make = OPTIMIZERS["adam"] if name == "adam" else manopt.optim.RiemannianSGD
    expected = trained(make)
    request.getfixturevalue("public_only")
    torch.save(network(), file := io.BytesIO())
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    close(train(model, make(model.parameters())), expected)


def test_a_solve_on_public_names(public_only):
    a = torch.arange(1, 5, dtype=F64)
    result = manopt.minimize(lambda x: a @ x**2, manopt.Sphere(4), method="trust-regions")
    assert result.cost.item() == pytest.approx(1)


def test_transforms_and_tracing_on_public_names(public_only):
    a = torch.randn(3, 4)
    close(torch.vmap(manopt.Sphere(4).project)(a), a / a.norm(dim=1, keepdim=True), 1e-6)
    with torch._subclasses.FakeTensorMode():
        assert not _host.has_values(torch.ones(1))
    assert _host.has_values(a)
    assert _torch.never_compiled(lambda: 1)() == 1


def test_products_on_public_names(public_only):
    a, b = torch.randn(2, 9, 9)
    close(_torch.onednn_product(a, b), a @ b, 1e-5)
    assert not _torch.products_lose_digits(False)
    setting = torch.backends.mkldnn.matmul
    before, setting.fp32_precision = setting.fp32_precision, "bf16"
    try:
        assert _torch.products_lose_digits(False)
        close(matmul(a, b), (a.double() @ b.double()).float(), 0)
    finally:
        setting.fp32_precision = before


def test_a_compiled_product_without_the_mark_of_a_constant(monkeypatch, compiler):
    monkeypatch.delattr(_torch.products_lose_digits, "_dynamo_marked_constant")
    a = torch.randn(30, 30)
    close(_torch.compiled(matmul, backend="eager")(a, a), a @ a, 1e-5)


def test_no_function_counts_as_pure_without_a_way_to_tell(monkeypatch, compiler):
    def answer():
        return _torch.is_pure(lambda backend: _torch.compiled(cos, backend=backend), torch.ones(2))

    def cos(x):
        return x.cos()

    assert answer() is True
    monkeypatch.setattr(_torch, "_find", lambda module, name: None)
    assert answer() is False


def test_a_scaler_that_unscales_by_itself(monkeypatch):
    monkeypatch.delattr(_torch.Unscaling, "_step_supports_amp_scaling")
    weight = torch.nn.Parameter(torch.zeros(1))
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(weight.sum()).backward()
    scaler.step(manopt.optim.RiemannianSGD([weight], 0.5))
    assert weight.item() == -0.5
