"""`minimize`, its solvers, and the parts from which they are built."""

from ._minimize import minimize
from ._spectrum import hessian_spectrum
from ._truncated_cg import truncated_cg
from .direct.nelder_mead import NelderMead
from .direct.particle_swarm import ParticleSwarm
from .direct.quadratic_test import QuadraticTest
from .line_search import LineSearch
from .newton_test import NewtonTest
from .nonsmooth.proximal_gradient import ProximalGradient
from .nonsmooth.quasi_newton import Nonsmooth
from .problem import Problem
from .result import Evaluations, History, Multipliers, Result, Status
from .sample import Sample
from .smooth.conjugate_gradient import ConjugateGradient
from .smooth.gradient_descent import SteepestDescent
from .smooth.lbfgs import LBFGS
from .smooth.trust_regions import TrustRegions
from .solver import Solver
from .squares import LeastSquaresResult, Residuals, least_squares
from .stopping import State, Stopping, Verdict

__all__ = [
    "LBFGS",
    "ConjugateGradient",
    "Evaluations",
    "History",
    "LeastSquaresResult",
    "LineSearch",
    "Multipliers",
    "NelderMead",
    "NewtonTest",
    "Nonsmooth",
    "ParticleSwarm",
    "Problem",
    "ProximalGradient",
    "QuadraticTest",
    "Residuals",
    "Result",
    "Sample",
    "Solver",
    "State",
    "Status",
    "SteepestDescent",
    "Stopping",
    "TrustRegions",
    "Verdict",
    "hessian_spectrum",
    "least_squares",
    "minimize",
    "truncated_cg",
]
