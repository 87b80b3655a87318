from .newton import NewtonTest  # noqa: F401


def tolerance(problem):
    return problem.tolerance


def _looser(tol):
    return min(100 * tol, tol**0.5 / 10)
