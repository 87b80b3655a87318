"""The steppers' step, on tensors that are laid out like a weight."""

from typing import Any, NamedTuple

from torch import Tensor

from .._constraint import Constraint
from .._programs import NO_COMPLEX_KERNELS, Program, program, warn_not_compiled
from ..manifolds._host import can_look
from ..manifolds._inputs import per_point
from ..manifolds._motion import Scalar
from ..steppers._commit import Verdict, both, commit
from ..steppers._noise import SEED, successor
from ..steppers._rule import State
from ..steppers._state import rate_tensor
from ..steppers._step import HELD, POINT, Form, Step
from ._member import Member


class Update(NamedTuple):
    step: Step
    layout: Constraint
    forms: dict[str, Form]
    #: Whether the weight may have been taken off its manifold.
    edited: bool = False
    #: How long a step the retraction is planned for, where it cannot look.
    reach: float | None = None

    @classmethod
    def of(cls, member: Member, edited: bool = False, reach: float | None = None) -> "Update":
        return cls(member.step, member.layout, member.forms, edited, reach)

    def to_points(self, tensors: State) -> State:
        points = {k: self.layout.arrange(a) if self._follows(k) else a for k, a in tensors.items()}
        if (count := points["step"]).ndim:  # Members of a stack have each their own.
            points["step"] = count.view(-1, *[1] * (points[POINT].ndim - 1))
        return points

    def to_weights(self, points: State, like: State) -> State:
        return {
            k: self.layout.restore(a, like[k].shape) if self._follows(k) else a.view_as(like[k])
            for k, a in points.items()
        }

    def _follows(self, name: str) -> bool:
        """Whether this tensor is laid out like the weight."""
        return name != "step" and (name not in self.forms or self.forms[name].kind != "shared")

    def stabilized(self, tensors: State) -> State:
        return self.to_weights(self.step.stabilized(self.to_points(tensors), self.forms), tensors)


def updated(
    update: Update,
    lr: Scalar,
    tensors: State,
    grad: Tensor,
    allowed: Verdict,
    touched: Tensor | None,
    stabilize: int | None,
) -> tuple[State, Verdict]:
    """The tensors after a step, if it is `allowed`; and which points took it, or had no need to.

    The tensors may include `HELD`: whether any point was held at the end of its range.
    """
    step, layout, forms, edited, reach = update
    old = update.to_points(tensors)
    rows = None if touched is None else layout.arrange(touched)
    new, good = step.propose(lr, old, layout.arrange(grad), forms, reach, rows)
    held = new.pop(HELD, None)
    if edited and not step.manifold._replaced:  # A retraction brings back much, but no reflection.
        inside = step.manifold.contains(new[POINT] / layout.scale)
        good = both(good, per_point(step.manifold, inside))
    moves = good = both(good, allowed)
    if rows is not None:
        moves, good = both(moves, rows), True if good is True else good | ~rows
    new = commit(
        moves, new, old, ["step", *(name for name, form in forms.items() if form.kind == "shared")]
    )
    if moves is not True and not moves.numel():  # No point has carried the verdict.
        new["step"] = old["step"] + allowed
    if step.rule.draws_noise:  # A point that was held must not meet the same noise again.
        new |= commit(allowed, {SEED: successor(old[SEED])}, {SEED: old[SEED]})
    # The built-in retractions repair rounding at every step.
    if stabilize and step.manifold._replaced:
        due = new["step"] % stabilize == 0
        if not can_look(due) or due.any():
            new = commit(both(moves, due), step.stabilized(new, forms), new)
    flags = {} if held is None else {HELD: (held & moves).any()}
    return update.to_weights(new, tensors) | flags, good


class Compiler:
    """Runs `updated` compiled, by `backend` or torch's. If that fails, it warns once and stops."""

    def __init__(self, backend: Any = None) -> None:
        self.works, self.backend = True, backend
        self.programs: dict[Any, Program] = {}

    def __call__(
        self, update: Update, lr: Scalar, tensors: State, grad: Tensor, *rest: Any
    ) -> tuple[State, Verdict]:
        cause: Exception | str = NO_COMPLEX_KERNELS
        if self.works and not (grad.is_meta or grad.is_complex()):
            rule, form = update.step.rule, (grad.shape, tensors[POINT].dtype, grad.device)
            key: Any = (repr(update.layout), type(rule), update.reach, *form)
            try:
                return self._run(key, update, rate_tensor(lr, grad), tensors, grad, *rest)
            except Exception as error:
                worn = "RecompileLimit" in type(error).__name__
                cause = (
                    "an option such as betas or momentum has changed too often" if worn else error
                )
        result = updated(update, lr, tensors, grad, *rest)  # An error of the rule's own comes here.
        if self.works and not grad.is_meta:
            self.works = grad.is_complex()
            warn_not_compiled(cause, stacklevel=8)
        return result

    def _run(self, key: Any, *arguments: Any) -> tuple[State, Verdict]:
        if self.backend is None:
            result: tuple[State, Verdict] = program(updated, key)(*arguments)
            return result
        if key not in self.programs:
            self.programs[key] = Program(updated, backend=self.backend)
        new, good = self.programs[key](*arguments)
        if not new[POINT].is_cuda:
            return new, good
        # The caller's backend may replay CUDA graphs, and the next would overwrite these.
        return {name: a.clone() for name, a in new.items()}, good if good is True else good.clone()
