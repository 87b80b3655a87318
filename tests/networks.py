"""A small network with every kind of constraint, and a loop that trains it."""

import pytest
import torch
from torch import nn

import manopt
from manopt.optim import RiemannianAdam, RiemannianRMSprop, RiemannianSGD

OPTIMIZERS = {
    "sgd": lambda params, **options: RiemannianSGD(params, 0.05, 0.9, 0.1, **options),
    "rmsprop": lambda params, **options: RiemannianRMSprop(params, 0.003, momentum=0.5, **options),
    "adam": lambda params, **options: RiemannianAdam(params, 0.02, amsgrad=True, **options),
}
every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def network(dtype=torch.float64, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        manopt.nn.orthogonal(nn.Conv1d(2, 3, 3, dtype=dtype)),
        nn.Flatten(),
        manopt.nn.orthogonal(nn.Linear(6, 7, dtype=dtype), scale=1.5),
        nn.Tanh(),
        manopt.nn.orthogonal(nn.Linear(7, 7, dtype=dtype)),
        manopt.nn.orthogonal(nn.Linear(7, 7, dtype=dtype)),
        nn.Tanh(),
        manopt.nn.unit_norm(nn.Linear(7, 5, dtype=dtype), dim=0),
        manopt.nn.unit_norm(nn.Linear(5, 3, dtype=dtype)),
    )


def loss_of(model, rows=slice(None)):
    like = next(model.parameters())
    data = torch.randn(16, 2, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    inputs = data[rows].to(like.device, like.dtype)
    return (model(inputs) - inputs[:, 0, :3]).square().mean()


def train(model, optimizer, steps=5, rows=slice(None), step=None):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model, rows).backward()
        (step or optimizer.step)()
    return model.state_dict()


def trained(make, steps=5, dtype=torch.float64):
    model = network(dtype)
    return train(model, make(model), steps)
