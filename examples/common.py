"""Command line and plotting, shared by the examples."""

import argparse
from pathlib import Path

import torch

try:
    import sklearn  # noqa: F401
    from matplotlib.figure import Figure
except ImportError as error:
    raise SystemExit(f'{error}; run `pip install ".[examples]"` in a clone of manopt') from None


def arguments(doc, name):
    parser = argparse.ArgumentParser(description=doc)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=device)
    parser.add_argument("--plot", type=Path, default=f"plots/{name}.png", help="the file to write")
    torch.manual_seed(0)
    return parser


def descend(stepper, schedule, steps, gradient, start, gap):
    """Run `many_steps`; returns the last point, and the gap of every point on the way."""
    gaps = [gap(start)]
    x, _ = stepper.many_steps(
        schedule, steps, gradient, start, callback=lambda i, x, state: gaps.append(gap(x))
    )
    return x, torch.stack(gaps).abs().cpu()


def save_plot(path, panels, label):
    """`panels` maps a title to its curves, each a name and the gap at every step."""
    figure = Figure(figsize=(5.5 * len(panels), 4), layout="constrained")
    for axes, (title, curves) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for name, gaps in curves.items():
            axes.semilogy(gaps.clamp_min(1e-16), label=name)
        axes.set(title=title, xlabel="step", ylabel=label)
        axes.legend()
    save_figure(path, figure)


def save_figure(path, figure):
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
    print(f"Saved {path}")
