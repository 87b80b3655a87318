"""NIST's certified nonlinear regressions, by `least_squares` or as plain costs of `minimize`.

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
    """The residuals, the two starts, and the certified parameters, deviations and sum."""
    text = path.read_text("ascii")
    model = re.search(r"^ *((?:y|log\[y\]) +=.*?)\+ +e\s", text, re.MULTILINE | re.DOTALL)[1]
    left, right = " ".join(model.replace("[", "(").replace("]", ")").split()).split("=")
    residual = compile(f"({left}) - ({right})", path.name, "eval")
    header, *rows = text.rpartition("Data:")[2].strip().splitlines()
    data = dict(zip(header.split(), torch.from_numpy(np.loadtxt(rows)).T, strict=True))
    table = torch.from_numpy(np.loadtxt(re.findall(r"^ *b\d+ += (.*)", text, re.MULTILINE)))

    def residuals(b):
        parameters = {f"b{i}": value for i, value in enumerate(b, 1)}
        return eval(residual, NAMES | data | parameters)

    least = float(re.search(r"Residual Sum of Squares: +(\S+)", text)[1])
    return residuals, table[:, :2].T, table[:, 2], table[:, 3], least


def digits(found, certified):
    return -(found / certified - 1).abs().max().log10().item()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nist", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--method", help="a method of minimize, in place of least_squares")
    args = parser.parse_args()
    fits = solved = elsewhere = 0
    wanted = 4 if args.method else 6
    for path in sorted(args.folder.glob("*.dat")):
        residuals, starts, certified, deviations, least = read(path)
        for i, start in enumerate(starts, 1):
            space, spread = manopt.Euclidean(len(start)), ""
            if args.method:
                result = manopt.minimize(
                    lambda b, f=residuals: f(b).square().sum(), space, start, method=args.method
                )
            elif (result := manopt.least_squares(residuals, space, start)).success:
                spread = f"  deviations {digits(result.covariance().diag().sqrt(), deviations):.1f}"
            square, found = residuals(result.x).square().sum(), digits(result.x, certified)
            fits, solved = fits + 1, solved + (found >= wanted)
            elsewhere += bool(result.success and square > least * (1 + 1e-6) + 1e-20)
            print(
                f"{path.stem:<9} start {i}  {result.status.name:<14} {found:5.1f} digits  "
                f"cost {square / least:<10.8g} of the least  {result.iterations} iterations{spread}"
            )
    print(f"{solved} of {fits} reach {wanted} digits; {elsewhere} report success at a higher cost")


if __name__ == "__main__":
    main()
