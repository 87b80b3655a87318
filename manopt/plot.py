"""Pictures of runs and checks. Each function draws on `ax`, or on a new figure, and returns it.

They need matplotlib, which comes with the `plot` extra.
"""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from ._recorder import Recorder
from .diagnostics import Report
from .manifolds import PoincareBall, Sphere
from .manifolds._inputs import as_tensor, choice
from .manifolds.base import Manifold
from .solvers.result import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["convergence", "derivative_check", "disk_path", "sphere_path"]

# More curves of a batch than this would hide each other.
_MOST_CURVES = 50
_BESIDE = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}


def convergence(
    runs: Any,
    *,
    ax: "Axes | None" = None,
    y: Literal["cost", "grad_norm"] = "cost",
    x: Literal["iteration", "time"] = "iteration",
    optimum: float | Tensor | None = None,
) -> "Axes":
    """The progress of a `Result`, `Recorder` or `History`, or of a dict or list of them.

    Given the `optimum` of the cost, the distance from it is drawn on a logarithmic axis. A batch
    gets a curve for each of its first 50 problems.
    """
    choice("y", y, ("cost", "grad_norm"))
    choice("x", x, ("iteration", "time"))
    if optimum is not None and y != "cost":
        raise ValueError("optimum is a cost, so it needs y='cost'")
    listed = dict(enumerate(runs)) if isinstance(runs, (list, tuple)) else runs
    histories = {name: getattr(run, "history", run) for name, run in _named(listed).items()}
    for history in histories.values():
        if not isinstance(history, History):
            raise TypeError(f"runs must be results, recorders or histories, got {history!r}")
    ax = _axes(ax)
    for name, history in histories.items():
        values = getattr(history, y).double()
        if optimum is not None:
            given = optimum.detach().cpu() if isinstance(optimum, Tensor) else optimum
            best = torch.as_tensor(given, dtype=torch.float64)
            # Hitting it exactly would leave a hole in the curve.
            values = (
                (values - best).abs().maximum(torch.finfo(history.cost.dtype).eps / 2 * best.abs())
            )
        curves = values.reshape(len(history), -1)[:, :_MOST_CURVES].numpy()
        along = history.time.numpy() if x == "time" else np.arange(len(history))
        lines = ax.plot(along, curves[:, :1], label=name)
        if curves.shape[1] > 1:
            ax.plot(along, curves[:, 1:], color=lines[0].get_color(), alpha=0.3, linewidth=0.8)
    label = "gradient norm" if y != "cost" else "cost" if optimum is None else "|cost − optimum|"
    ax.set(xlabel="seconds" if x == "time" else x, ylabel=label)
    if label != "cost" and any(np.any(np.asarray(line.get_ydata()) > 0) for line in ax.lines):
        ax.set_yscale("log", nonpositive="mask")
    return _with_legend(ax, histories)


def sphere_path(
    paths: Any,
    *,
    ax: "Axes | None" = None,
    cost: Callable[[Tensor], Tensor] | None = None,
    view: Any = None,
) -> "Axes":
    """Paths on the unit sphere in R³: a k × 3 tensor, a `Recorder`, or a dict of them.

    The sphere is seen from the direction `view`, by default the paths' middle, and what lies behind
    is dotted. `cost`, which must take a batch of points, shades it. A path starts at a ring.
    """
    sphere, given = Sphere(3), _paths(paths, Sphere(3))
    like = next(iter(given.values()))
    if view is None:  # The middle of the ground covered, however long a path rests at its end.
        middles = [
            (p[1:] * p.diff(dim=0).norm(dim=-1, keepdim=True)).sum(0) for p in given.values()
        ]
        view = torch.stack([m.to(like) for m in middles]).sum(0) + 1e-6 * like[0]
    toward = sphere.project(as_tensor("view", view).detach().to(like))
    up = sphere.project(
        sphere.to_tangent(toward, torch.eye(3).to(like)[2 - int(abs(toward[2]) > 0.99)])
    )
    frame = torch.stack([torch.linalg.cross(up, toward), up, toward])
    ax = _disk(ax, 1)
    if cost is not None:
        tilt, turn = torch.meshgrid(
            torch.linspace(0, math.pi / 2, 40), torch.linspace(0, math.tau, 121), indexing="ij"
        )
        grid = torch.stack([tilt.sin() * turn.cos(), tilt.sin() * turn.sin(), tilt.cos()], -1)
        points = (grid.to(like) @ frame).flatten(0, 1)
        values = cost(points)
        if values.shape != points.shape[:1]:
            raise ValueError(f"cost must give one value a point, got shape {tuple(values.shape)}")
        shades = values.detach().cpu().view(tilt.shape).numpy()
        ax.contourf(
            *grid[..., :2].numpy().transpose(2, 0, 1), shades, 14, cmap="Greys_r", alpha=0.35
        )
    for name, path in given.items():
        seen = (_arcs(sphere, path).to(like) @ frame.T).cpu().numpy()
        _draw(ax, name, seen[:, :2], seen[:, 2] >= 0)
    return _with_legend(ax, given, **_BESIDE)


def disk_path(paths: Any, *, ax: "Axes | None" = None, c: float = 1.0) -> "Axes":
    """Paths in `PoincareBall(2, c)`: a k × 2 tensor, a `Recorder`, or a dict of them.

    Geodesics join the points. A path starts at a ring, and ends at a dot.
    """
    ball = PoincareBall(2, c)
    given = _paths(paths, ball)
    ax = _disk(ax, c**-0.5)
    for name, path in given.items():
        points = _arcs(ball, path).cpu().numpy()
        _draw(ax, name, points, np.ones(len(points), bool))
    return _with_legend(ax, given, **_BESIDE)


def derivative_check(report: Report, *, ax: "Axes | None" = None) -> "Axes":
    """The errors behind the slopes of a check's `report`, each with the slope it should have."""
    if not isinstance(report, Report):
        raise TypeError(f"report must be the result of a check, got {type(report).__name__}")
    ax = _axes(ax)
    for name, slope in report.slopes.items():
        label = f"{name}: slope {slope.value:.2f}, expected {slope.expected}"
        shown = np.isfinite(slope.errors) & (slope.errors > 0)
        steps, errors = slope.steps[shown], slope.errors[shown]
        (line,) = ax.plot(steps, errors, label=label)
        if len(steps):
            anchor = np.abs(np.log(steps / 1e-2)).argmin()
            guide = errors[anchor] * (steps / steps[anchor]) ** slope.expected
            visible = guide >= errors.min()
            ax.plot(steps[visible], guide[visible], "--", color=line.get_color(), linewidth=0.8)
            ax.set(xscale="log", yscale="log")
    ax.set(xlabel="step", ylabel="error of the Taylor model")
    return _with_legend(ax, report.slopes)


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            'manopt.plot needs matplotlib: run `pip install ".[plot]"` in a clone of manopt, '
            "or `pip install matplotlib`"
        ) from error
    return pyplot.subplots(layout="constrained")[1]


def _named(given: Any) -> dict[str | None, Any]:
    if not isinstance(given, Mapping):
        return {None: given}
    if not given:
        raise ValueError("there is nothing to draw: the dict or list is empty")
    return {str(name): value for name, value in given.items()}


def _with_legend(ax: "Axes", named: Mapping[Any, Any], **place: Any) -> "Axes":
    if any(named):
        ax.legend(fontsize="small", **place)
    return ax


def _paths(given: Any, manifold: Manifold) -> dict[str | None, Tensor]:
    paths = {}
    for name, value in _named(given).items():
        path = as_tensor("paths", value.points if isinstance(value, Recorder) else value).detach()
        if path.ndim != 2 or not len(path) or path.shape[1:] != manifold.shape:
            size = manifold.shape[0]
            raise ValueError(f"a path must have shape (k, {size}), got {tuple(path.shape)}")
        if not (manifold.contains(path) | manifold.contains(path.float())).all():
            raise ValueError(f"a path must lie on {manifold!r}; M.project moves it there")
        paths[name] = path
    return paths


def _arcs(manifold: Manifold, path: Tensor) -> Tensor:
    """`path`, with points put in along the geodesics between its own."""
    times = torch.arange(16, device=path.device) / 16
    between = manifold.geodesic(path[:-1, None], path[1:, None], times)
    return torch.cat([between.flatten(0, 1), path[-1:]])


def _disk(ax: "Axes | None", radius: float) -> "Axes":
    ax, turn = _axes(ax), np.linspace(0, math.tau, 200)
    ax.fill(radius * np.cos(turn), radius * np.sin(turn), fill=False, edgecolor="gray")
    ax.set_aspect("equal")
    ax.set_axis_off()
    return ax


def _draw(ax: "Axes", name: str | None, points: Any, in_front: Any) -> None:
    (line,) = ax.plot(*np.where(in_front, points.T, np.nan), label=name)
    color = line.get_color()
    if not in_front.all():
        ax.plot(*np.where(in_front, np.nan, points.T), ":", color=color)
    ax.scatter(*points[[0, -1]].T, edgecolors=color, facecolors=["white", color], zorder=3)
