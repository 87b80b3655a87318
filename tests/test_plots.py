"""Recording a run, drawing it, and showing it in a notebook."""

import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure
from support import F64, close, same

import manopt
from manopt import Recorder, Sphere, plot
from manopt.diagnostics import Report

WEIGHTS = torch.tensor([1.0, 2, 4], dtype=F64)
START = Sphere(3).project(torch.ones(3, dtype=F64))


def cost(x):
    return (WEIGHTS * x * x).sum(-1)


@pytest.fixture
def ax():
    return Figure().subplots()


def test_a_recorder_keeps_the_history_that_minimize_does():
    starts = Sphere(3).random_point(2, 4, dtype=F64)
    total = lambda x: cost(x).sum(-1)  # noqa: E731
    run = Recorder(total, Sphere(3), starts, keep_points=True)
    result = manopt.minimize(total, Sphere(3), starts, callback=run)
    close(
        (run.history.cost, run.history.grad_norm), (result.history.cost, result.history.grad_norm)
    )
    same(run.points[[0, -1]], torch.stack([starts, result.x]))


def test_a_recorder_follows_many_steps_on_a_product(device):
    manifold = manopt.Product({"u": Sphere(3), "s": manopt.SPD(2)})
    start = manifold.random_point(device=device)
    total = lambda x: x["u"][0] + x["s"].trace()  # noqa: E731
    run = Recorder(total, manifold, start, keep_points=True)
    x, _ = manopt.Adam(manifold).many_steps(0.1, 5, manopt.gradient(total), start, callback=run)
    assert len(run.history) == len(run.points["s"]) == 6
    close(run.history[-1].cost, total(x).cpu(), 1e-6)
    norm = (1 - x["u"][0] ** 2 + x["s"].square().sum()).sqrt()
    close(run.history[-1].grad_norm, norm.cpu(), 1e-5)
    assert (run.history.time.diff() > 0).all()


def test_convergence_draws_each_run(ax):
    runs = {name: manopt.minimize(cost, Sphere(3), START, method=name) for name in ("cg", "lbfgs")}
    assert plot.convergence(runs, optimum=1, ax=ax) is ax
    for line, (name, result) in zip(ax.lines, runs.items(), strict=True):
        assert line.get_label() == name
        np.testing.assert_allclose(line.get_ydata(), (result.history.cost - 1).abs(), atol=2e-16)
    assert ax.get_yscale() == "log"


def test_a_batch_over_time_on_a_new_figure():
    result = manopt.minimize(cost, Sphere(3), Sphere(3).random_point(60, dtype=F64))
    ax = plot.convergence(result, y="grad_norm", x="time")
    pyplot.close(ax.figure)
    assert len(ax.lines) == 50
    np.testing.assert_array_equal(
        ax.lines[7].get_xydata().T, [result.history.time, result.history.grad_norm[:, 7]]
    )


def test_the_far_side_of_the_sphere_is_dotted(ax):
    plot.sphere_path([[1, 0, 0], [0, 0, 1], [-1, 0, 0]], view=[1, 0, 0], cost=cost, ax=ax)
    front, back = (line.get_xydata() for line in ax.lines)
    np.testing.assert_allclose(front[8], [0, 0.5**0.5], atol=1e-7)
    np.testing.assert_allclose(back[24], [0, 0.5**0.5], atol=1e-7)
    assert np.isnan([front[24], back[8]]).all()


def test_geodesics_of_the_disk_are_circles_that_cross_the_rim_at_right_angles(ax):
    plot.disk_path({"arc": np.array([[0.5, 0], [0, 0.5]])}, ax=ax)
    distances = np.linalg.norm(ax.lines[0].get_xydata() - 1.25, axis=1)
    np.testing.assert_allclose(distances, np.sqrt(2 * 1.25**2 - 1))


def test_a_wrong_gradient_shows_beside_the_slope_it_should_have(ax):
    report = manopt.check_gradient(cost, Sphere(3), START, grad=lambda x: x * WEIGHTS)
    errors, guide = plot.derivative_check(report, ax=ax).lines
    assert "slope 1.00, expected 2" in errors.get_label()
    assert np.polyfit(*np.log(guide.get_data()), 1)[0] == pytest.approx(2)


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda: plot.convergence([1.0, 0.5]), TypeError, "results, recorders or histories"),
        (lambda: plot.convergence({}), ValueError, "nothing to draw"),
        (lambda: plot.sphere_path(torch.eye(4)), ValueError, r"shape \(k, 3\)"),
        (lambda: plot.disk_path([[2, 0]]), ValueError, "must lie on"),
        (lambda: plot.sphere_path(Recorder(cost, Sphere(3), START)), ValueError, "keep_points"),
    ],
)
def test_errors_name_the_cause(draw, error, message):
    with pytest.raises(error, match=message):
        draw()


def test_without_matplotlib_the_error_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        plot.disk_path([[0, 0]])


def cells(shown):
    return [
        [cell.text for cell in row]
        for row in ElementTree.fromstring(shown._repr_html_()).iter("tr")
    ]


def test_tables_for_notebooks_escape_their_text():
    result = manopt.minimize(cost, Sphere(3), START)
    assert cells(result)[:2] == [["status", "CONVERGED"], ["cost", "1"]]
    assert cells(result.history)[1] == ["cost", "2.33333333333", "1"]
    name = "<b>a & b</b>"
    assert cells(Report({}, {name: 1.0}, 0.1)) == [["FAILED", name, "error 1.0e+00"]]
