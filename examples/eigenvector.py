"""The leading eigenvector of the digits' covariance: maximise xᵀCx on the sphere."""

import torch
from common import arguments, descend, save_plot
from sklearn.datasets import load_digits

import manopt

args = arguments(__doc__, "eigenvector").parse_args()
covariance = torch.cov(torch.tensor(load_digits().data, device=args.device).T)
values, vectors = torch.linalg.eigh(covariance)


def cost(x):
    return -x @ covariance @ x


def gap(x):
    return 1 + cost(x) / values[-1]


sphere = manopt.Sphere(64)
start = sphere.random_point(dtype=torch.float64, device=args.device)
x, gaps = descend(manopt.Momentum(sphere), 0.01, 400, manopt.gradient(cost), start, gap)

angle = min(sphere.dist(x, vectors[:, -1]), sphere.dist(x, -vectors[:, -1]))
print(f"Leading eigenvector  relative gap to eigh: {gaps[-1]:.1e}  angle: {angle:.1e}")
save_plot(args.plot, {"leading eigenvector": {"Momentum": gaps}}, "relative gap in the eigenvalue")
