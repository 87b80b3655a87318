"""First and second derivatives in each mode of autograd, and by finite differences.

A function takes a tensor of times, and each of its values depends on its own time alone. So one
pass of any mode gives the derivatives of a whole batch of curves.
"""

import torch
from support import F64, each, entries, leaves
from torch.autograd import forward_ad
from torch.func import grad, jvp


def times(t, v):
    """Each point of the batch `v`, multiplied by its time."""
    return each(lambda a: t.reshape(t.shape + (1,) * (a.ndim - t.ndim)) * a, v)


def wave(result):
    """A number for each member of the batch, in which every entry counts."""
    rows = torch.cat([entries(a).reshape(len(a), -1) for a in leaves(result)], -1)
    return rows @ torch.arange(1, rows.shape[-1] + 1, dtype=rows.dtype).square().sin()


def _reverse(f):
    return grad(lambda t: f(t).sum())


def _forward(f):
    return lambda t: jvp(f, (t,), (torch.ones_like(t),))[1]


def _backward(values, t):
    return torch.autograd.grad(values.sum(), t, create_graph=True, materialize_grads=True)[0]


def backward_twice(f, t):
    t = t.clone().requires_grad_()
    first = _backward(f(t), t)
    return first.detach(), _backward(first + 0 * t, t).detach()


def dual_of_backward(f, t):
    with forward_ad.dual_level():
        t = forward_ad.make_dual(t.clone().requires_grad_(), torch.ones_like(t))
        return tuple(a.detach() for a in forward_ad.unpack_dual(_backward(f(t), t)))


def forward_of_reverse(f, t):
    """What `torch.func.hessian` does."""
    return jvp(_reverse(f), (t,), (torch.ones_like(t),))


def forward_twice(f, t):
    return jvp(_forward(f), (t,), (torch.ones_like(t),))


def reverse_of_forward(f, t):
    first, pull = torch.func.vjp(_forward(f), t)
    return first, pull(torch.ones_like(t))[0]


def reverse_twice(f, t):
    first, pull = torch.func.vjp(_reverse(f), t)
    return first, pull(torch.ones_like(t))[0]


MODES = [backward_twice, forward_of_reverse, forward_twice]
ALL_MODES = [*MODES, dual_of_backward, reverse_of_forward, reverse_twice]


def differences(f, t, h=2e-3):
    """Both derivatives by five points, with an error of order h⁴."""
    a, b, c, d, e = (f(t + k * h) for k in range(-2, 3))
    return (8 * (d - b) - (e - a)) / (12 * h), (16 * (d + b) - (e + a) - 30 * c) / (12 * h * h)


def disagreements(f, shape=(), modes=MODES, expected=None, tol=1e-6, dtype=F64):
    """Each mode, order and index at which the derivative at time 0 is wrong."""
    t = torch.zeros(shape, dtype=dtype)
    expected = differences(f, t) if expected is None else expected
    found = []
    for mode in modes:
        for order, got, right in zip((1, 2), mode(f, t), expected, strict=True):
            right = torch.as_tensor(right, dtype=dtype).expand(shape)
            wrong = ~((got - right).abs() <= tol * (1 + right.abs()))
            for index in map(tuple, wrong.nonzero().tolist()):
                found.append((mode.__name__, order, index, got[index].item(), right[index].item()))
    return found
