"""Gradients through `minimize`."""

import pytest
import torch
from support import F64, close

import manopt
from manopt import Euclidean, Grassmann, Orthogonal, Product, Sphere, Stiefel, minimize

DIAGONAL = torch.tensor([1.0, 2, 4, 7], dtype=F64)
START = torch.full((4,), 0.5, dtype=F64)


@pytest.mark.parametrize("method", ["lbfgs", "cg", "gradient-descent", "trust-regions"])
def test_procrustes_against_the_derivative_of_the_svd(method, dtype, device):
    a, b = (torch.randn(5, 9, 3, dtype=dtype, device=device, requires_grad=True) for _ in range(2))
    weights = torch.randn(5, 3, 3, dtype=dtype, device=device)
    u, _, vh = torch.linalg.svd(a.mT @ b)
    result = minimize(
        lambda q: (a @ q - b).square().sum((-2, -1)),
        Orthogonal(3),
        method=method,
        differentiable=True,
        device=device,
    )
    ours, theirs = (
        torch.autograd.grad((weights * q).sum() + cost.sum(), (a, b))
        for q, cost in [(result.x, result.cost), (u @ vh, (a @ u @ vh - b).square().sum((-2, -1)))]
    )
    close(ours, theirs, 1e-9 if dtype == F64 else 1e-3)


def test_a_product_against_finite_differences():
    manifold, start = Product({"u": Sphere(3), "s": Euclidean(2)}), {"u": [1, 0, 0], "s": [0, 0]}

    def solve(theta):
        def cost(x):
            return (
                -theta[:3] @ x["u"]
                + (x["s"] - theta[3:] * x["u"][:2]).cosh().sum()
                + x["s"][0] ** 2
            )

        result = minimize(cost, manifold, start, differentiable=True)
        return result.x["u"], result.x["s"], result.cost

    theta = torch.tensor([2.0, 1, -1, 0.5, 0.3], dtype=F64, requires_grad=True)
    assert torch.autograd.gradcheck(solve, theta, atol=1e-7, rtol=1e-6)


def test_a_subspace_against_the_derivative_of_eigh():
    data, weights = torch.randn(12, 5, dtype=F64, requires_grad=True), torch.randn(5, 5, dtype=F64)
    x = minimize(lambda x: -(data @ x).square().sum(), Grassmann(5, 2), differentiable=True).x
    top = torch.linalg.eigh(data.T @ data).eigenvectors[:, -2:]
    close(*(torch.autograd.grad((weights * (q @ q.T)).sum(), data) for q in (x, top)), 1e-9)


@pytest.mark.parametrize("with_hessp", [False, True])
def test_derivatives_by_hand(with_hessp):
    b = torch.tensor([3.0, 0, 4], dtype=F64, requires_grad=True)
    hessp = (lambda x, v: 0 * v) if with_hessp else None
    x = minimize(lambda x: -b @ x, Sphere(3), grad=lambda x: -b, hessp=hessp, differentiable=True).x
    close(*(torch.autograd.grad(q[0], b) for q in (x, b / b.norm())), 1e-8)


def test_the_graph_does_not_grow_with_the_iterations():
    def nodes(node, seen):
        if node is not None and node not in seen:
            seen.add(node)
            for parent, _ in node.next_functions:
                nodes(parent, seen)
        return len(seen)

    def solve(start):
        b = torch.eye(4, dtype=F64)[0].requires_grad_()
        return minimize(lambda x: DIAGONAL @ x**2 - b @ x, Sphere(4), start, differentiable=True)

    long, short = solve(START), solve([1, 0, 0, 0])
    assert long.iterations > 5 > short.iterations
    assert nodes(long.x.grad_fn, set()) == nodes(short.x.grad_fn, set())


def test_backward_uses_the_data_of_the_solve():
    first, second = (torch.tensor(v, dtype=F64, requires_grad=True) for v in ([3.0, 4], [5.0, 12]))
    current = [first]
    by_autograd, by_hand = (
        minimize(lambda x: -current[0] @ x, Sphere(2), hessp=hessp, differentiable=True).x
        for hessp in (None, lambda x, v: 0 * v)
    )
    current[0] = second
    close(torch.autograd.grad(by_autograd[0], first)[0], torch.tensor([16, -12], dtype=F64) / 125)
    with pytest.raises(RuntimeError, match="data changed"):
        by_hand[0].backward()


def test_an_optimum_that_is_not_isolated(dtype):
    weights = DIAGONAL.to(dtype).clone().requires_grad_()
    with pytest.warns(UserWarning, match="not isolated"):
        result = minimize(lambda x: (weights @ x**2).sum(), Stiefel(4, 2), differentiable=True)
    with pytest.raises(RuntimeError, match="not isolated.*Grassmann"):
        torch.autograd.grad(result.x.sum(), weights, retain_graph=True)
    # The least cost has a derivative all the same.
    close(
        torch.autograd.grad(result.cost, weights)[0], torch.tensor([1, 1, 0, 0], dtype=dtype), 1e-5
    )


def test_an_optimum_that_was_not_reached_spoils_no_other():
    b = torch.tensor([[1.0, 0, 0, 0], [0, 1, 2, 0]], dtype=F64, requires_grad=True)
    start = torch.eye(4, dtype=F64)[[0, 0]]
    with pytest.warns(UserWarning, match="not reached in 1 of 2 problems"):
        x = minimize(
            lambda x: -(b * x).sum(-1), Sphere(4), start, max_iterations=1, differentiable=True
        ).x
    with pytest.raises(RuntimeError, match="not reached"):
        torch.autograd.grad(x.sum(), b, retain_graph=True)
    close(
        torch.autograd.grad(x[0].sum(), b)[0], torch.tensor([[0, 1, 1, 1], [0, 0, 0, 0]], dtype=F64)
    )


def test_second_derivatives_are_refused_and_not_wrong():
    b = torch.tensor([3.0, 4], dtype=F64, requires_grad=True)
    result = minimize(lambda x: -b @ x, Sphere(2), differentiable=True)
    for value in (result.x[0], result.cost):
        (grad,) = torch.autograd.grad(value * b[0], b, create_graph=True)
        with pytest.raises(NotImplementedError, match="no second derivative"):
            torch.autograd.grad(grad.sum(), b)


def test_a_cost_without_a_second_derivative_is_refused():
    sphere = manopt.Sphere(3)
    points = sphere.project(torch.randn(4, 3, dtype=F64) + 3).requires_grad_()

    def cost(x):  # A mean has only a first derivative.
        return -sphere.frechet_mean(torch.cat([x[None], points]))[0]

    with pytest.raises(ValueError, match="differentiate twice"):
        minimize(cost, sphere, points[0].detach(), differentiable=True, max_iterations=2)


def test_the_nearest_rotation_to_a_rotation_moves_with_it():
    group = manopt.SpecialOrthogonal(4)
    y, weights = group.random_point(dtype=F64).requires_grad_(), torch.randn(4, 4, dtype=F64)
    x = minimize(lambda x: group.dist(x, y) ** 2, group, differentiable=True, dtype=F64).x
    (grad,) = torch.autograd.grad((weights * x).sum(), y)
    close(group.to_tangent(y, grad), group.to_tangent(y, weights), 1e-7)


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(("kind", "offset"), [(torch.float32, 1000), (F64, 1e6)])
def test_a_median_far_from_the_origin_moves_with_its_data(by_hand, kind, offset):
    points = (torch.randn(20, 2, dtype=kind) + offset).requires_grad_()

    def distances(x):
        return ((x - points).square().sum(-1, keepdim=True) + 0.1).sqrt()

    grad = (lambda x: ((x - points) / distances(x)).sum(0)) if by_hand else None
    x = minimize(
        lambda x: distances(x).sum(), Euclidean(2), points.mean(0), grad=grad, differentiable=True
    ).x
    close(torch.autograd.grad(x[0], points)[0].sum(0), torch.tensor([1, 0], dtype=kind), 1e-4)
