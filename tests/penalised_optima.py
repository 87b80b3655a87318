"""Seeded penalised problems, built backwards from a minimiser and a subgradient there."""

import math

import numpy as np
import torch
from support import F64, leaves
from torch.utils._python_dispatch import TorchDispatchMode

import manopt
from manopt.penalties import L1, GroupL1


def soft(x, threshold):
    return x.sgn() * (x.abs() - threshold).clamp_min(0)


def indicator(inside):
    return torch.where(inside, 0.0, math.inf)


def sparse(a, b, kept):
    return L1(1.0), a * kept, torch.where(kept, a.sign(), b)


def groups(a, b, kept):
    x = a * kept[:, :1]
    return GroupL1(1.0), x, torch.where(kept[:, :1], a / a.norm(dim=-1, keepdim=True), b / 2)


def box(a, b, kept):
    pair = lambda x: indicator(x.abs().max() <= 1), lambda x, t: x.clamp(-1, 1)
    return pair, torch.where(kept, a.tanh(), a.sign()), ~kept * a.sign() * b.abs()


def elastic_net(a, b, kept):
    _, x, s = sparse(a, b, kept)
    return (lambda x: (x.abs() + x * x / 2).sum(), lambda x, t: soft(x, t) / (1 + t)), x, s + x


def ball(a, b, kept):
    pair = lambda x: indicator(x.norm() <= 1 + 1e-6), lambda x, t: x / x.norm().clamp_min(1)
    return pair, a / a.norm(), a / a.norm()


def nuclear_norm(a, b, kept):
    def prox(x, t):
        u, values, vh = torch.linalg.svd(x, full_matrices=False)
        return u * soft(values, t) @ vh

    u, values, vh = torch.linalg.svd(a, full_matrices=False)
    first = torch.arange(len(values)) == 0
    s = u * torch.where(first, 1, b[0].abs()) @ vh
    return (lambda x: torch.linalg.svdvals(x).sum(), prox), u * (values * first) @ vh, s


KINDS = (sparse, groups, box, elastic_net, ball, nuclear_norm)


def solve_known(seed, kind, dtype=F64, rows=4, condition=1e3, unit_columns=False, **options):
    """The result, and its distance to the only minimiser."""
    rng = np.random.default_rng(seed)
    a, b = (torch.tensor(v) for v in (rng.normal(size=(rows, 3)), rng.uniform(-1, 1, (rows, 3))))
    kept = torch.tensor(rng.uniform(size=(rows, 3)) < 0.5)
    kept[0] = True
    penalty, best, s = kind(a, b, kept)
    turn = torch.tensor(np.linalg.qr(rng.normal(size=(3 * rows,) * 2))[0])
    root = (turn * torch.logspace(0.5, 0.5 - math.log10(condition) / 2, 3 * rows)).to(dtype)
    manifold, start = manopt.Euclidean(rows, 3), torch.zeros_like(a)
    if unit_columns:  # For the kinds whose minimiser scales with the columns of `a`.
        a = a / best.norm(dim=0)
        manifold, (penalty, best, s) = manopt.Oblique(rows, 3), kind(a, b, kept)
        start = manifold.project(best + b / 10)

    def cost(x):
        u = (x - best.to(x)).flatten() @ root
        return (u.square() / 2 + u**4 / 100).sum() - (s.to(x) * x).sum()

    result = manopt.minimize(cost, manifold, start.to(dtype), penalty=penalty, **options)
    return result, (result.x - best).norm()


class Largest(TorchDispatchMode):
    """The most entries of any tensor that is made."""

    entries = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        out = operation(*args, **(kwargs or {}))
        sizes = [a.numel() for a in leaves(out) if isinstance(a, torch.Tensor)]
        self.entries = max([self.entries, *sizes])
        return out
