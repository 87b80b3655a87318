"""How well do a few noisy landmarks fix a rotation? Sample the posterior, and plot its spread.

The landmarks lie near a line, so the turn about that line is far less certain than the others. The
model is B = AQ + noise, with a uniform prior on Q and the prior 1/σ on the noise's unknown size.
"""

import torch
from common import arguments, save_figure
from matplotlib.figure import Figure

import manopt

LANDMARKS, NOISE, CHAINS, DRAWS = 12, 0.25, 64, 100
args = arguments(__doc__, "bayesian_procrustes").parse_args()
like = {"dtype": torch.float64, "device": args.device}
rotations = manopt.SpecialOrthogonal(3)
a = torch.randn(LANDMARKS, 3, **like) * torch.tensor([1.0, 0.2, 0.2], **like)
truth = rotations.random_point(**like)
b = a @ truth + NOISE * torch.randn_like(a)


def squares(q):
    return (a @ q - b).square().sum((-2, -1))


def log_posterior(x):
    # The volumes of the two factors are the priors: Haar's measure, and dσ/σ.
    return -squares(x["q"]) / (2 * x["sigma"] ** 2) - b.numel() * x["sigma"].log()


model = manopt.Product({"q": rotations, "sigma": manopt.Positive()})
start = model.random_point(CHAINS, **like)
result = manopt.sample(log_posterior, model, start, DRAWS, measure="volume", warmup=100)
print(result)
draws, best = result.samples["q"].flatten(0, 1), rotations.project(a.T @ b)


def turns(q):
    """From the least-squares rotation, in degrees about the three axes of A."""
    return rotations.vee(rotations.group_log(q @ best.T)).rad2deg().cpu()


# With σ integrated out the posterior is a power of the squares, which a grid of turns can sum.
ticks = torch.linspace(-1, 1, 41, **like)
grid = torch.cartesian_prod(1.8 * ticks, 0.5 * ticks, 0.5 * ticks)
haar = 2 * torch.sinc(grid.norm(dim=-1) / (2 * torch.pi)).log()
on_grid = rotations.group_exp(rotations.hat(grid)) @ best
weights = (haar - b.numel() / 2 * squares(on_grid).log()).softmax(0)
exact = (weights @ grid.square()).sqrt().rad2deg()

angles = turns(draws)
for axis, spread, reference in zip("xyz", angles.square().mean(0).sqrt(), exact, strict=True):
    print(f"degrees about {axis}, sampled: {spread:5.2f}  by quadrature: {reference:5.2f}")
print(f"noise: {result.samples['sigma'].mean():.3f} ± {result.samples['sigma'].std():.3f}")

figure = Figure(figsize=(10, 4.5), layout="constrained")
space, spreads = figure.add_subplot(121, projection="3d"), figure.add_subplot(122)
for i, axis in enumerate("xyz"):
    color = f"C{i}"
    space.scatter(*(draws[::4] @ best.T)[:, i].T.cpu(), s=2, alpha=0.3, color=color)
    space.quiver(0, 0, 0, *(truth @ best.T)[i].cpu(), color=color, label=f"true {axis} axis")
    spreads.hist(angles[:, i], 50, density=True, alpha=0.5, color=color, label=f"about {axis}")
    spreads.axvline(turns(truth)[i], color=color, linestyle="--")
space.view_init(25, 35)
space.set(title="where the draws send each axis", aspect="equal", xticks=[], yticks=[], zticks=[])
spreads.set(title="turn from least squares; the truth is dashed", xlabel="degrees", yticks=[])
space.legend()
spreads.legend()
save_figure(args.plot, figure)
