"""From the arguments of `minimize` to its solver."""

from typing import Any

from ..manifolds._inputs import choice
from .constrained._method import ConstrainedSolver
from .direct.nelder_mead import NelderMead
from .direct.particle_swarm import ParticleSwarm
from .nonsmooth.proximal_gradient import ProximalGradient
from .nonsmooth.quasi_newton import Nonsmooth
from .smooth.conjugate_gradient import ConjugateGradient
from .smooth.gradient_descent import SteepestDescent
from .smooth.lbfgs import LBFGS
from .smooth.trust_regions import TrustRegions
from .solver import Solver

# For each name, the solver, and its fields under the names by which `minimize` takes them.
_METHODS: dict[str, tuple[type[Solver], dict[str, str]]] = {
    "lbfgs": (LBFGS, {"memory": "memory"}),
    "cg": (ConjugateGradient, {"beta": "beta", "restart": "restart"}),
    "gradient-descent": (SteepestDescent, {"step": "guess"}),
    "trust-regions": (TrustRegions, {"max_inner_iterations": "max_inner_iterations"}),
    "proximal-gradient": (ProximalGradient, {}),
    "nonsmooth": (Nonsmooth, {"memory": "memory"}),
    "nelder-mead": (NelderMead, {}),
    "particle-swarm": (ParticleSwarm, {"particles": "particles"}),
}

_NEED_GRADIENTS = ("grad", "preconditioner", "gtol", "equality", "inequality", "differentiable")
_WITH_CONSTRAINTS = (
    "put a convex constraint into the penalty, as a value of inf and a prox that projects; or "
    "write x = u - v with u, v >= 0 as inequalities, so that an L1 term is their smooth sum"
)
# What cannot be combined with a penalty, and what to do instead.
_NOT_WITH_PENALTY = {
    "equality": _WITH_CONSTRAINTS,
    "inequality": _WITH_CONSTRAINTS,
    "preconditioner": "a prox has one step length, so rescale the variables or weigh the factors",
    "differentiable": (
        "solve without it, then again from the result with its zeros held by equality=, and with "
        "the penalty of the other entries in the cost"
    ),
}


def choose_solver(method: str | Solver, options: dict[str, Any], **arguments: Any) -> Solver:
    """Raises unless the method can honour each of the `arguments` that is not None."""
    given = {name for name, value in arguments.items() if value is not None}
    if "penalty" in given and method == "lbfgs":
        method = "proximal-gradient"
    solver = _read_method(method, options)
    if "penalty" in given:
        if not isinstance(solver, ProximalGradient):
            raise ValueError(
                f'method={method!r} takes no penalty=; leave the method out, or give "proximal-'
                'gradient"'
            )
        for name in sorted(given & _NOT_WITH_PENALTY.keys()):
            raise ValueError(f"penalty= cannot be combined with {name}=; {_NOT_WITH_PENALTY[name]}")
    elif isinstance(solver, ProximalGradient):
        raise ValueError(f"method={method!r} needs a penalty=, such as manopt.penalties.L1(0.1)")
    for name in _NEED_GRADIENTS:
        if name in given and not solver.uses_gradient:
            raise ValueError(f"method={method!r} uses no gradient, so it takes no {name}=")
    if not solver.smooth and given & {"equality", "inequality"}:
        raise ValueError(
            f"method={method!r} takes no constraints, since their method needs a smooth cost; add "
            "a large multiple of abs(h) or relu(g) to the cost, which is exact for this method"
        )
    if not solver.smooth and "differentiable" in given:
        raise ValueError(
            f"method={method!r} takes no differentiable=, since a kink has no Hessian; smooth the "
            "kinks, and use another method"
        )
    if given & {"equality", "inequality"}:
        return ConstrainedSolver(solver, newton=method == "lbfgs" and not options)
    return solver


def _read_method(method: str | Solver, options: dict[str, Any]) -> Solver:
    if isinstance(method, Solver):
        if options:
            raise TypeError(
                f"minimize has no option {next(iter(options))!r} for a Solver, "
                f"which takes its own: {type(method).__name__}(...)"
            )
        return method
    if isinstance(method, type) and issubclass(method, Solver):
        raise TypeError(f"method must be an instance of a Solver: {method.__name__}()")
    choice("method", method, _METHODS)
    kind, fields = _METHODS[method]
    for name in options.keys() - fields:
        raise TypeError(
            f"method={method!r} has no option {name!r}; it has {list(fields) or 'none'}"
        )
    return kind(**{fields[name]: value for name, value in options.items()})
