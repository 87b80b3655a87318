"""The examples and every Python block of the manual, run as a user would."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    # The frameworks take long to import, so their own slow tests run that page.
    if "```python" in p.read_text("utf-8") and p.name != "frameworks.md"
]


@pytest.fixture
def example(monkeypatch, capsys, tmp_path, device):
    """Runs an example, and returns the lines that it printed."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "--device", str(device), *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        assert (tmp_path / "plots" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    return run


def figures(output, before):
    return [float(value) for value in re.findall(before + r"[^:\n]*: +(\S+)", output)]


def test_pca(example):
    output = example("pca")
    assert [gap < 1e-8 for gap in figures(output, "full batch")] == [True] * 3
    assert [gap < 1e-2 for gap in figures(output, "minibatch")] == [True] * 3


def test_pca_on_a_users_file(example):
    samples = np.random.default_rng(0).normal(size=(200, 5)) * [9e5, 5e5, 2e5, 1e5, 1e3] + 1e7
    np.save("mine.npy", np.asfortranarray(samples.astype(">i4")))
    output = example("pca", "mine.npy", "--components", 2, "--steps", 400)
    assert [gap < 1e-6 for gap in figures(output, "full batch")] == [True] * 3


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.arange(5.0), "expected rows"),
        (np.array([[1, np.nan], [2, 3]]), "NaN"),
        (np.ones((3, 2)), "rows are the same"),
        (np.array([[None]]), "Object arrays"),
    ],
)
def test_pca_explains_a_bad_file(example, capsys, samples, message):
    np.save("mine.npy", samples)
    with pytest.raises(SystemExit):
        example("pca", "mine.npy")
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_procrustes(example):
    output = example("procrustes")
    assert sorted(re.findall(r"det (\S+)", output)) == ["+1", "+1", "+1", "-1"]
    assert [error < 1e-8 for error in figures(output, "largest error")] == [True] * 4


def test_eigenvector(example):
    assert [angle < 1e-7 for angle in figures(example("eigenvector"), "angle")] == [True]


def test_thomson(example):
    assert [gap < 1e-9 for gap in figures(example("thomson"), "gap")] == [True, True]


@pytest.mark.parametrize("nodes", [200, pytest.param(10_000, marks=pytest.mark.slow)])
def test_max_cut(example, nodes):
    output = example("max_cut", "--nodes", nodes)
    assert [gap < 1e-12 for gap in figures(output, "known value")] == [True, True]
    assert [0 <= gap < 1e-5 for gap in figures(output, "dual bound")] == [True]
    values = [float(value) for value in re.findall(r"rank \d+ +value (\S+)", output)]
    assert values == sorted(values)
    assert len(values) > 1 or nodes == 200  # The small graph needs no higher rank.


@pytest.mark.slow
def test_bayesian_procrustes(example):
    output = example("bayesian_procrustes")
    sampled = figures(output, "sampled")
    assert sampled == pytest.approx(figures(output, "quadrature"), rel=0.08)
    assert sampled[0] > 2 * max(sampled[1:])


def test_robust_procrustes(example):
    squares, robust, reference = figures(example("robust_procrustes"), "degrees")
    assert robust < squares / 10
    assert reference < 1e-4


@pytest.mark.slow
def test_orthogonal_network(example):
    output = example("orthogonal_network")
    assert [accuracy > 0.95 for accuracy in figures(output, "accuracy")] == [True, True]
    assert [error < 1e-5 for error in figures(output, "constraint error")] == [False, True]


@pytest.mark.parametrize("size", [300, pytest.param(5000, marks=pytest.mark.slow)])
def test_matrix_completion(example, size):
    output = example("matrix_completion", "--size", size, "--rank", 3)
    assert [error < 1e-7 for error in figures(output, "relative error")] == [True, True]


def test_covariance_mean(example):
    output = example("covariance_mean")
    assert [norm < 1e-10 for norm in figures(output, "gradient norm")] == [False, True]
    euclidean, mixed, invariant = figures(output, "accuracy")
    assert euclidean < mixed < invariant


def test_tree_embedding(example):
    output = example("tree_embedding", "--depth", 3, "--steps", 300)
    hyperbolic, euclidean = figures(output, "precision")
    assert hyperbolic > max(0.8, euclidean + 0.1)


def test_pose_graph(example):
    output = example("pose_graph")
    start, plain, robust = figures(output, "mean distance")
    assert 5 * robust < start < plain / 5
    assert output.count("CONVERGED") == 3


@pytest.mark.parametrize(
    ("kind", "turn", "weights"),
    [
        ("SE2", "0", [1, 2, 3]),
        pytest.param("SE3:QUAT", "0 0 0 0 1", [1, 2, 3, 4, 5, 6], marks=pytest.mark.slow),
    ],
    ids=["2D", "3D"],
)
def test_pose_graph_on_a_users_file(example, kind, turn, weights):
    """Three edges of weight 1 along x share a misclosure of 0.3, which costs 3 · 0.1² / 2."""
    information = " ".join(map(str, np.diag(weights)[np.triu_indices(len(weights))]))
    lines = [
        "# ids in no order",
        *(f"VERTEX_{kind} {id_} {x} 0 {turn}" for id_, x in [(70, 2), (5, 0), (2**62, 9), (12, 1)]),
        "",
        "FIX 12",
        *(
            f"EDGE_{kind}\t{ends} {x} 0 {turn} {information}  # measured"
            for ends, x in [("5 12", 1), ("12 70", 1), ("70 5", -2.3)]
        ),
    ]
    Path("mine.g2o").write_bytes("\r\n".join(lines).encode())
    output = example("pose_graph", "mine.g2o", "--outliers", 0)
    assert figures(output, "cost")[:2] == pytest.approx([0.015, 0.015])
    assert figures(output, "mean distance")[0] == pytest.approx((0.1 + 0.1) / 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("VERTEX_SE2 0 0 0 0", "it has no edges"),
        ("VERTEX_SE2 0 0 0 0\nEDGE_SE2 0 4 1 0 0 1 0 0 1 0 1", "pose 4 is named, but has no"),
        ("\nEDGE_SE2 0 1 1 0 0", "line 2: EDGE_SE2 needs 11 finite numbers"),
        ("VERTEX_XY 0 1 1", "line 1: VERTEX_XY is not one of"),
    ],
)
def test_pose_graph_explains_a_bad_file(example, capsys, text, message):
    Path("mine.g2o").write_text(text)
    with pytest.raises(SystemExit):
        example("pose_graph", "mine.g2o")
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual(page, tmp_path, monkeypatch):
    """Blocks share a namespace from the top of the page down, and assert their own results."""
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    assert "assert " in code
    Path("page.py").write_text(code, "utf-8")
    runpy.run_path("page.py", run_name="__main__")
    pyplot.close("all")
