"""Rules as a user would write them, from public names alone."""

from dataclasses import dataclass

import torch

import manopt
from manopt import Slot


@dataclass(frozen=True)
class Lion(manopt.Stepper):
    beta: float = 0.9

    def slots(self, shape):
        return {"average": Slot("tangent")}

    def direction(self, g, state, context):
        average = torch.lerp(g, state["average"], self.beta)
        return average.sgn(), {"average": average}


class Normalised(manopt.Stepper):
    """The whole tensor moves by the rate."""

    def direction(self, g, state, context):
        return g / g.norm(), {}


class Shampoo(manopt.Stepper):
    """For matrices; anything else gets gradient descent."""

    def slots(self, shape):
        sides = zip(("left", "right"), shape, strict=True) if len(shape) == 2 else ()
        return {name: Slot("free", shape=(size, size)) for name, size in sides}

    def direction(self, g, state, context):
        if not state:
            return g, {}
        left, right = state["left"] + g @ g.mT, state["right"] + g.mT @ g
        return root(left) @ g @ root(right), {"left": left, "right": right}


def root(a):
    values, vectors = torch.linalg.eigh(a)
    return vectors * (values + 0.01) ** -0.25 @ vectors.mT


class InPlace(manopt.Stepper):
    """Adagrad with momentum, in the manner of torch's optimizers, and a slot that it ignores."""

    def slots(self, shape):
        return {"mean": Slot("tangent"), "sum": Slot("moment"), "idle": Slot("free", shape=(2,))}

    def direction(self, g, state, context):
        state["sum"].add_(context.square(g))
        state["mean"].mul_(0.5).add_(g.div_(context.step.sqrt()))
        return state["mean"] / (state["sum"] + 1e-8).sqrt(), state


class Averaged(manopt.Stepper):
    """The mean of all gradients so far, with every promise."""

    def slots(self, shape):
        return {"mean": Slot("tangent")}

    @manopt.steppers.declare(pointwise=True, coordinate_free=True, pure=True)
    def direction(self, g, state, context):
        mean = state["mean"] + (g - state["mean"]) / context.step
        return mean, {"mean": mean}


RULES = [Lion, Normalised, Shampoo, InPlace, Averaged]
