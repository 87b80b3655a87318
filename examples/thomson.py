"""Thomson's problem: charges on a sphere, with the least energy. One call runs many restarts."""

import torch
from common import arguments, save_plot

import manopt

KNOWN = {12: 49.165253058, 32: 412.261274651}
args = arguments(__doc__, "thomson").parse_args()


def energy(x):
    first, second = torch.triu_indices(x.shape[1], x.shape[1], 1, device=x.device)
    return (1 / (x[:, first] - x[:, second]).norm(dim=-1)).sum(-1)


sphere, curves = manopt.Sphere(3), {}
for points, known in KNOWN.items():
    starts = sphere.random_point(16, points, dtype=torch.float64, device=args.device)
    result = manopt.minimize(energy, sphere, starts)
    best = result.cost.min().item()
    print(f"{points} charges  energy {best:.9f}  gap to the known optimum: {abs(best - known):.1e}")
    curves[f"{points} charges"] = result.history.cost[:, result.cost.argmin().item()] - best
save_plot(args.plot, {"Thomson's problem": curves}, "energy above the least")
