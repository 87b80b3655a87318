"""`minimize` on NIST's certified nonlinear regressions, as plain sums of squares.

Run `python -m benchmarks.nist FOLDER`, with the .dat files of the Statistical Reference Datasets.
"""

import argparse
import re
from pathlib import Path

import numpy as np
import torch

import manopt

NAMES = {name: getattr(torch, name) for name in ("exp", "log", "sin", "cos", "arctan", "pi")}


def read(path):
    """The sum of squares, the two starts, the certified parameters and the certified sum."""
    text = path.read_text("ascii")
    model = re.search(r"^ *((?:y|log\[y\]) +=.*?)\+ +e\s", text, re.MULTILINE | re.DOTALL)[1]
    left, right = " ".join(model.replace("[", "(").replace("]", ")").split()).split("=")
    residual = compile(f"({left}) - ({right})", path.name, "eval")
    header, *rows = text.rpartition("Data:")[2].strip().splitlines()
    data = dict(zip(header.split(), torch.from_numpy(np.loadtxt(rows)).T, strict=True))
    table = torch.from_numpy(np.loadtxt(re.findall(r"^ *b\d+ += (.*)", text, re.MULTILINE)))

    def cost(b):
        parameters = {f"b{i}": value for i, value in enumerate(b, 1)}
        return eval(residual, NAMES | data | parameters).square().sum()

    least = float(re.search(r"Residual Sum of Squares: +(\S+)", text)[1])
    return cost, table[:, :2].T, table[:, 2], least


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nist", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--method", default="lbfgs")
    args = parser.parse_args()
    fits = solved = elsewhere = 0
    for path in sorted(args.folder.glob("*.dat")):
        cost, starts, certified, least = read(path)
        for i, start in enumerate(starts, 1):
            result = manopt.minimize(cost, manopt.Euclidean(len(start)), start, method=args.method)
            digits = -(result.x / certified - 1).abs().max().log10().item()
            higher = result.cost > least * (1 + 1e-6) + 1e-20
            fits, solved = fits + 1, solved + (digits >= 4)
            elsewhere += bool(result.success and higher)
            print(
                f"{path.stem:<9} start {i}  {result.status.name:<14} {digits:5.1f} digits  "
                f"cost {result.cost / least:<10.8g} of the least  {result.iterations} iterations"
            )
    print(f"{solved} of {fits} reach four digits; {elsewhere} report success at a higher cost")


if __name__ == "__main__":
    main()
