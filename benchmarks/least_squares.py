"""`least_squares` with its defaults, beside gtsam and SciPy, in float64."""

from unittest import mock

import numpy as np
import scipy.optimize
import scipy.sparse
import torch
from scipy.spatial.transform import Rotation

import manopt
from manopt.solvers.squares import _cholesky

from . import timing
from .sparse_data import read_bal, read_g2o

SPHERE, LADYBUG = 1687.00581, 1.341e4
SAMPLE = 200  # The fits on which the peer is timed.


def pose_graph(path, device, rounds):
    """The peer's graph is built before its clock starts; ours is analysed within our time.

    The peer gets the loosest power of ten as tolerance that reaches the gap.
    """
    import gtsam

    graph = read_g2o(path)
    factors, values = gtsam.NonlinearFactorGraph(), gtsam.Values()
    for k, pose in enumerate(graph.poses.numpy()):
        values.insert(k, gtsam.Pose3(pose))
    for i, j, motion, kappa, tau in zip(*(a.numpy() for a in graph[1:]), strict=True):
        noise = gtsam.noiseModel.Diagonal.Precisions(np.repeat([kappa, tau], [12, 4]))
        factors.add(gtsam.FrobeniusBetweenFactorPose3(i, j, gtsam.Pose3(motion), noise))
    graph = type(graph)(*(a.to(device) for a in graph))

    def gap(tol):
        options = gtsam.LevenbergMarquardtParams()
        options.setRelativeErrorTol(tol)
        options.setAbsoluteErrorTol(tol)
        end = gtsam.LevenbergMarquardtOptimizer(factors, values, options).optimize()
        return abs(factors.error(end) / least - 1)

    def ours():
        result = manopt.least_squares(graph.residuals(), manopt.SpecialEuclidean(3), graph.poses)
        timing.require(result.success and abs(2 * result.cost / SPHERE - 1) < 1e-8, result)
        return result.cost.item()

    least = ours()
    tol = timing.loosest(gap, [10.0**-k for k in range(5, 11)], "gtsam misses the gap")
    modes = {
        "defaults": mock.patch.object(_cholesky, "has_cholmod", mock.Mock(return_value=False))(ours)
    }
    if _cholesky.has_cholmod() and device.type == "cpu":
        modes["extra `sparse`"] = ours
    timings = timing.race({"gtsam": lambda: gap(tol), **modes}, rounds, device)
    return timing.rows("L1 pose graph sphere2500", timings, 1, list(modes))


def bundle_adjustment(path, device, rounds):
    """The peer has the pattern of the Jacobian, and scales by it. Both stop at one cost."""
    bundle = read_bal(path)
    cameras, points, i, j, pixels = (a.numpy() for a in bundle)
    problem = type(bundle)(*(a.to(device) for a in bundle)).problem()

    def residuals(x):
        camera, point = x[: cameras.size].reshape(-1, 9), x[cameras.size :].reshape(-1, 3)
        turns, rest = Rotation.from_rotvec(camera[:, :3]).as_matrix()[i], camera[i, 3:]
        seen = np.einsum("tab,tb->ta", turns, point[j]) + rest[:, :3]
        p = -seen[:, :2] / seen[:, 2:]
        square = (p * p).sum(-1, keepdims=True)
        gain = rest[:, 3:4] * (1 + square * (rest[:, 4:5] + square * rest[:, 5:]))
        return (gain * p - pixels).ravel()

    own = [9 * i[:, None] + np.arange(9), cameras.size + 3 * j[:, None] + np.arange(3)]
    columns = np.hstack(own).repeat(2, 0).ravel()
    pattern = scipy.sparse.csr_array(
        (np.ones(len(columns)), columns, np.arange(0, len(columns) + 1, 12))
    )

    def stop(intermediate_result):
        if intermediate_result.cost <= LADYBUG:
            raise StopIteration

    def theirs():
        start = np.concatenate([cameras.ravel(), points.ravel()])
        end = scipy.optimize.least_squares(
            residuals, start, jac_sparsity=pattern, x_scale="jac", callback=stop
        )
        timing.require(end.cost <= LADYBUG, f"SciPy ends at {end.cost}")

    def ours():
        result = manopt.least_squares(*problem, callback=lambda i, x, entry: entry.cost <= LADYBUG)
        timing.require(result.cost <= LADYBUG, result)

    timings = timing.race({"SciPy": theirs, "defaults": ours}, (rounds + 2) // 3, device)
    return timing.rows("L2 Ladybug 49, to a cost of 1.341e4", timings, 1, ["defaults"])


def curve_fits(device, rounds):
    """Decays with an offset, at 50 noisy times each."""
    torch.manual_seed(0)
    t, count = torch.linspace(0, 4, 50, dtype=torch.float64), 10_000
    truth = 0.5 + 1.5 * torch.rand(count, 3, dtype=torch.float64)

    def model(b, t):
        return b[:, :1] * torch.exp(-b[:, 1:2] * t) + b[:, 2:]

    y = model(truth, t) + 0.05 * torch.randn(count, 50, dtype=torch.float64)
    times, data, start, costs = t.to(device), y.to(device), torch.ones_like(truth).to(device), {}
    t = t.numpy()

    def jacobian(b, y):
        decay = np.exp(-b[1] * t)
        return np.stack([decay, -b[0] * t * decay, np.ones_like(t)], 1)

    def theirs(method, jacobian):
        costs[method] = [
            scipy.optimize.least_squares(
                lambda b, y: b[0] * np.exp(-b[1] * t) + b[2] - y,
                *(np.ones(3), jacobian),
                method=method,
                args=(own,),
            ).cost
            for own in y[:SAMPLE].numpy()
        ]

    def ours():
        result = manopt.least_squares(lambda b: model(b, times) - data, manopt.Euclidean(3), start)
        gap = result.cost[:SAMPLE].cpu() / torch.tensor(costs["lm"]) - 1
        timing.require(result.success.all() and gap.max() < 1e-10, result)

    peers = {
        "SciPy": lambda: theirs("trf", "2-point"),
        "SciPy's MINPACK, given the Jacobian": lambda: theirs("lm", jacobian),
    }
    timings = timing.race({**peers, "defaults": ours}, rounds, device)
    for name in peers:
        timings[name].rounds = [seconds * count / SAMPLE for seconds in timings[name].rounds]
        own = {key: timings[key] for key in (name, "defaults")}
        yield from timing.rows("L3 10,000 curve fits of 3 parameters", own, 1, ["defaults"])


def run(key, device, rounds, folder):
    if key == "L3":
        return curve_fits(device, rounds)
    race, name = {
        "L1": (pose_graph, "sphere2500.g2o"),
        "L2": (bundle_adjustment, "problem-49-7776-pre.txt"),
    }[key]
    if folder is None:
        return [f"| {key} needs --data, a folder with {name} |"]
    return race(folder / name, device, rounds)
