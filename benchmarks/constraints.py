"""Non-negative PCA by `minimize` with its defaults, beside SciPy's two general methods."""

import functools

import numpy as np
import scipy.optimize
import scipy.sparse
import torch

import manopt

from . import timing

SIZE, CLOSE = 1000, 1e-8


def run(device, rounds):
    """The peers get exact derivatives and native bounds, and are stopped on reaching our cost."""
    torch.manual_seed(0)
    signal = torch.randn(SIZE, dtype=torch.float64).add(0.5) / SIZE**0.5
    data = torch.randn(2 * SIZE, SIZE, dtype=torch.float64) + 2 * torch.randn(2 * SIZE, 1) * signal
    covariance, start = data.T.cov(), torch.full_like(signal, SIZE**-0.5)
    there, c = covariance.to(device), covariance.numpy()

    def ours():
        sphere, x0 = manopt.Sphere(SIZE), start.to(device)
        result = manopt.minimize(lambda x: -x @ there @ x, sphere, x0, inequality=torch.neg)
        timing.require(result.success and result.violation <= CLOSE, result)
        return result.cost.item()

    least = ours()

    def reached(x):
        return max(abs(x @ c @ x / least + 1), abs(x @ x - 1), -x.min()) <= CLOSE

    def stop(intermediate_result):
        if reached(intermediate_result.x):
            raise StopIteration

    def theirs(method, **options):
        hessian = (
            {"hess": lambda x, v: 2 * v[0] * scipy.sparse.eye_array(SIZE)}
            if "hessp" in options
            else {}
        )
        end = scipy.optimize.minimize(
            *(lambda x: (-x @ (y := c @ x), -2 * y), start.numpy()),
            method=method,
            jac=True,
            bounds=scipy.optimize.Bounds(0, np.inf),
            constraints=scipy.optimize.NonlinearConstraint(
                lambda x: x @ x, 1, 1, lambda x: scipy.sparse.csr_array(2 * x[None]), **hessian
            ),
            callback=stop,
            tol=1e-15,
            **options,
        )
        timing.require(reached(end.x), f"{method} ends at {end.fun}, not {least}")

    peers = {
        "SLSQP": functools.partial(theirs, "SLSQP", options={"maxiter": 1000}),
        "trust-constr": functools.partial(theirs, "trust-constr", hessp=lambda x, v: -2 * (c @ v)),
    }
    timings = timing.race({**peers, "defaults": ours}, (rounds + 2) // 3, device)
    for name in peers:
        own = {key: timings[key] for key in (name, "defaults")}
        yield from timing.rows("K1 non-negative PCA, 1,000 variables", own, 1, ["defaults"])
