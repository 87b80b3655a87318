"""The groups' exponentials, logarithms and coordinates, with their derivatives."""

import math

import mpmath
import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.func import jacfwd, jacrev, vmap

import manopt
from manopt import Orthogonal, SpecialEuclidean, SpecialOrthogonal, Unitary
from manopt.manifolds import _host, _torch

F64 = torch.float64
SMALL = [kind(n) for kind in (SpecialOrthogonal, SpecialEuclidean) for n in (2, 3)]
MATRICES = [*SMALL, SpecialOrthogonal(5), SpecialEuclidean(4), Unitary(3)]
TRIVIAL = [Orthogonal(1), Orthogonal(3), SpecialEuclidean(1), Unitary(1)]
ENTRYWISE = [
    *(manopt.Euclidean(), manopt.Euclidean(2, 3), manopt.Euclidean(2, field="complex")),
    *(manopt.Positive(2), manopt.ComplexCircle(2)),
]
ALL = MATRICES + TRIVIAL + ENTRYWISE
# With both sides of each change of formula.
ANGLES = [0, 1e-20, 1e-8, 1e-4, 0.02, 0.49, 0.501, 0.999, 1.001, 2.1, 3.08, math.pi - 1e-3]


def over(groups):
    return pytest.mark.parametrize("group", groups, ids=repr)


def close(a, b, tolerance):
    torch.testing.assert_close(a, torch.as_tensor(b).to(a.dtype), atol=tolerance, rtol=0)


def turning_by(group, angles):
    """Coordinates with these largest angles, and translations near 1."""
    v = group.hat(torch.randn(len(angles), group.dim, dtype=F64))
    turn = v[:, : group.n, : group.n]
    turn *= (torch.tensor(angles, dtype=F64) / torch.linalg.matrix_norm(turn, 2))[:, None, None]
    return group.vee(v)


def tied(group, angle):
    """Coordinates that turn every plane by the same angle."""
    v = torch.zeros_like(group.identity(dtype=F64))
    if v.is_complex():
        return group.vee(v + 1j * angle * torch.eye(group.n, dtype=F64))
    for i in range(0, group.n - 1, 2):
        v[i + 1, i], v[i, i + 1] = angle, -angle
    x = group.random_point(dtype=F64)
    return group.vee(x @ v @ group.inverse(x))


def expm_along(v, d):
    """exp(v + td) and two derivatives by t at 0, from scipy's exponential of a block matrix."""
    blocks = np.kron(np.eye(3), v.numpy()) + np.kron(np.eye(3, k=1), d.numpy())
    value, first, second = np.split(scipy.linalg.expm(blocks)[: len(v)], 3, 1)
    return torch.from_numpy(np.stack([value, first, 2 * second]))


def along(curve, like, forward):
    """A curve in t and two derivatives at 0, for each item of a batch."""

    def derivative(f):
        def reverse(t):
            value = f(t)
            u = torch.zeros_like(value, requires_grad=True)
            (pulled,) = torch.autograd.grad(value, t, u, create_graph=True)
            return torch.autograd.grad(pulled, u, create_graph=True)[0]

        return (lambda t: torch.func.jvp(f, (t,), (torch.ones_like(t),))[1]) if forward else reverse

    t = torch.zeros((), dtype=like, requires_grad=not forward)
    results = [f(t) for f in (curve, derivative(curve), derivative(derivative(curve)))]
    return torch.stack(results).detach()


def errors(group, c, dtype, forward):
    """Those of exp and of log, by order of derivative and item."""
    d = torch.nn.functional.normalize(torch.randn_like(c), dim=-1)
    c, d = c.to(dtype), d.to(dtype)
    exact = torch.stack([*map(expm_along, group.hat(c.double()), group.hat(d.double()))], 1)
    found = along(lambda t: group.group_exp(group.hat(c + t * d)), dtype, forward)
    x = exact.to(found.dtype)
    back = along(
        lambda t: group.vee(group.group_log(x[0] + t * x[1] + t * t / 2 * x[2])), dtype, forward
    )
    line = torch.stack([c, d, 0 * d])
    return (found - exact).abs().amax((-2, -1)), (back - line).abs().amax(-1)


def test_conventions():
    w, a = torch.randn(2, 3, dtype=F64)
    close(SpecialOrthogonal(3).hat(w) @ a, np.cross(w.numpy(), a.numpy()), 1e-15)
    assert SpecialEuclidean(2).hat([1, 2, 3]).tolist() == [[0, -1, 2], [1, 0, 3], [0, 0, 0]]
    twist = [[0, -3, 2, 4], [3, 0, -1, 5], [-2, 1, 0, 6], [0, 0, 0, 0]]
    assert SpecialEuclidean(3).hat([1, 2, 3, 4, 5, 6]).tolist() == twist
    assert SpecialOrthogonal(4).hat([1, 2, 3, 4, 5, 6])[3].tolist() == [4, 5, 6, 0]
    assert Unitary(2).hat([1, 2, 3, 4]).tolist() == [[3j, -1 + 2j], [1 + 2j, 4j]]
    assert manopt.Euclidean(2, field="complex").hat([1, 2, 3, 4]).tolist() == [1 + 2j, 3 + 4j]
    circle = manopt.ComplexCircle()
    close(circle.group_exp(circle.hat([math.pi / 2])), [1j], 1e-15)
    close(manopt.Positive(1).group_log([math.e]), [1], 1e-15)


@over(ALL)
def test_round_trips_over_batches(group, dtype, either_path):
    for batch in ((), (0,), (2, 3)):
        c = torch.randn(*batch, group.dim, dtype=dtype) / 4
        v = group.hat(c)
        x = group.group_exp(v)
        assert x.shape == v.shape == (*batch, *group.shape)
        assert group.is_tangent(group.identity(dtype=dtype), v).all()
        assert group.contains(x).all()
        assert torch.equal(group.vee(v), c)
        close(group.vee(group.group_log(x)), c, 20 * torch.finfo(dtype).eps)


@over(MATRICES)
def test_log_is_scipys(group):
    x = group.random_point(5, dtype=F64)
    logs = np.stack([scipy.linalg.logm(a) for a in x.numpy()])
    close(group.group_log(x), logs if x.is_complex() else logs.real, 1e-11)


@over(MATRICES)
@pytest.mark.parametrize("forward", [False, True], ids=["reverse", "forward"])
def test_values_and_two_derivatives(group, dtype, forward):
    c = torch.cat([turning_by(group, ANGLES), torch.stack([tied(group, a) for a in (1e-6, 2)])])
    of_exp, of_log = errors(group, c, dtype, forward)
    eps = torch.finfo(dtype).eps
    # Past the first ten angles, scipy errs by hundreds of eps, and near a half turn so does the
    # logarithm that has no closed form.
    for error in (of_exp, of_log):
        assert error[:, :10].max() < 50 * eps
        assert error.max() < (500 if group in SMALL else 50_000) * eps


@over(MATRICES)
def test_tiny_angles_keep_their_digits(group, dtype):
    for angle in (1e-20, 1e-9, 1e-3):
        c = (angle * torch.randn(group.dim, dtype=F64)).to(dtype)
        v = group.hat(c)
        with mpmath.workdps(50):
            exact = np.array(mpmath.expm(mpmath.matrix(v.tolist())).tolist(), complex)
        x = torch.from_numpy(exact if v.is_complex() else exact.real).to(v.dtype)
        tolerance = 20 * angle * torch.finfo(dtype).eps
        close(group.vee(group.group_exp(v)), group.vee(x), tolerance)
        close(group.vee(group.group_log(x)), c, tolerance)


@over(MATRICES)
def test_half_turns_and_long_motions(group):
    c = torch.cat([turning_by(group, [math.pi, 50]), tied(group, math.pi)[None]])
    v = group.hat(c)
    x = group.group_exp(v)
    close(x, scipy.linalg.expm(v.numpy()), 1e-12)
    close(x, scipy.linalg.expm(group.group_log(x).numpy()), 1e-12)


@over([SpecialEuclidean(3), SpecialEuclidean(4)])
def test_a_far_translation_costs_no_digits(group):
    v = group.hat(turning_by(group, [1.0])[0])
    scale = torch.ones_like(v)
    scale[:-1, -1] = 1e12
    close(group.group_exp(scale * v) / scale, scipy.linalg.expm(v.numpy()), 1e-14)


@over([*MATRICES, Orthogonal(3), *ENTRYWISE])
@pytest.mark.slow
def test_a_pose_residual_by_finite_differences(group):
    a = group.group_exp(group.hat(torch.randn(group.dim, dtype=F64)))

    def residual(c):
        x, y = group.group_exp(group.hat(c)).unbind()
        between = group.compose(group.inverse(group.compose(a, x)), group.compose(a, y))
        return group.vee(group.group_log(between))

    c = torch.zeros(2, 2, group.dim, dtype=F64)
    c[:, 1].normal_(std=0.3)
    c.requires_grad_()
    assert gradcheck(residual, c, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(residual, c, check_fwd_over_rev=True, fast_mode=True)


@over([SpecialEuclidean(3), SpecialEuclidean(4)])
def test_under_transforms(group):
    def round_trip(c):
        return group.vee(group.group_log(group.group_exp(group.hat(c))))

    c, eye = turning_by(group, [0, 2]), torch.eye(group.dim)
    close(vmap(jacrev(round_trip))(c), eye.expand(2, -1, -1), 1e-13)
    assert vmap(jacfwd(jacrev(round_trip)))(c).abs().max() < 1e-12


@given(st.sampled_from(MATRICES), st.floats(-20, 0.49), st.integers(0, 2**31))
def test_exp_is_scipys_and_log_undoes_it(group, exponent, seed):
    torch.manual_seed(seed)
    v = group.hat(turning_by(group, [10**exponent])[0])
    close(group.group_exp(v), scipy.linalg.expm(v.numpy()), 1e-13)
    close(group.group_log(group.group_exp(v)), v, 1e-11)


@over(SMALL)
def test_closed_forms_wait_for_no_device(group, blind):
    with _torch.dispatched() as names:
        group.vee(group.group_log(group.group_exp(group.hat(torch.randn(2, group.dim)))))
    assert names
    assert not _host.waiting(names)


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_a_reflection_has_no_logarithm(n, request):
    x = Orthogonal(n).identity(2)
    x[1, 0, 0] = -1
    with pytest.raises(ValueError, match="reflection"):
        Orthogonal(n).group_log(x)
    request.getfixturevalue("blind")
    log = Orthogonal(n).group_log(x)
    assert (log[0] == 0).all()
    assert log[1].isnan().all()


@over(MATRICES)
def test_nan_stays_in_its_own_item(group):
    c = torch.randn(2, group.dim, dtype=F64) / 4
    c[1] = math.nan
    back = group.vee(group.group_log(group.group_exp(group.hat(c))))
    close(back[0], c[0], 1e-14)
    assert back[1].isnan().all()


def test_bad_input():
    group = SpecialEuclidean(3)
    with pytest.raises(ValueError, match=r"coordinates must have shape \(\.\.\., 6\)"):
        group.hat(torch.zeros(3))
    with pytest.raises(TypeError, match="coordinates must have a real"):
        Unitary(1).hat(torch.zeros(1, dtype=torch.complex64))
    for operation in (group.vee, group.group_exp, group.group_log):
        with pytest.raises(ValueError, match=r"must have shape \(\.\.\., 4, 4\)"):
            operation(torch.zeros(6))
    with pytest.raises(ValueError, match="must be positive"):
        manopt.Positive(1).group_log([-1.0])
    with pytest.raises(ValueError, match="overflow"):
        manopt.Positive(1).group_exp([1e3])
