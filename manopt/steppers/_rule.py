"""What a stepper says about its Euclidean rule."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from torch import Tensor

from ..manifolds import Manifold
from ..manifolds._config import Configurable
from ..manifolds._inputs import choice, integer

State: TypeAlias = dict[str, Tensor]
SecondMoment: TypeAlias = Literal["point", "element"]
Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(frozen=True)
class Slot:
    """A tensor that a rule keeps from step to step. It starts at zero.

    A "tangent" slot is a tangent vector, which the step transports. A "moment" is shaped like
    `context.square(g)`. A "free" one is left alone, and has a number for each entry of `g`; or any
    `shape`, and then belongs to no one point.
    """

    kind: Literal["tangent", "moment", "free"]
    shape: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        choice("the kind of a Slot", self.kind, ("tangent", "moment", "free"))
        if self.shape is None:
            return
        if self.kind != "free":
            raise ValueError(f"only a 'free' Slot takes a shape, but this is a {self.kind!r} one")
        if not isinstance(self.shape, (tuple, list)):
            raise TypeError(f"the shape of a Slot must be a tuple, got {self.shape!r}")
        sizes = tuple(integer("each size of a Slot", size, 0) for size in self.shape)
        object.__setattr__(self, "shape", sizes)


class Context(NamedTuple):
    """What `direction` is told besides the gradient and its state."""

    #: The number of this step, from 1: a real tensor that broadcasts against the gradient.
    step: Tensor
    #: The squared Riemannian norm of a vector, one number a point, with unit axes to broadcast
    #: against it. In flat space, or if the rule is `per_element`, the square of each entry.
    square: Callable[[Tensor], Tensor]
    #: The manifold of this tensor, which on a `Product` is the factor; and the point on it.
    manifold: Manifold = None  # type: ignore[assignment]
    point: Tensor = None  # type: ignore[assignment]
    #: The rate of this step: a number, or a real tensor with no axes.
    lr: float | Tensor = None  # type: ignore[assignment]
    #: For a rule that `draws_noise`, gives a new standard normal tangent vector, like `g`.
    noise: Callable[[], Tensor] = None  # type: ignore[assignment]


class Promises(NamedTuple):
    pointwise: bool = False
    coordinate_free: bool = False
    pure: bool = False
    longest: Callable[[Any], float] | None = None


def declare(
    *,
    pointwise: bool = False,
    coordinate_free: bool = False,
    pure: bool = False,
    longest: Callable[[Any], float] | None = None,
) -> Callable[[Method], Method]:
    """A decorator for `direction`, with promises that make its step cheaper.

    They hold for that method alone: a subclass that overrides it starts with none.

    Args:
        pointwise: No point of a batch affects another. Parameters may then be stacked, and cut
            into shards or into the rows that a sparse gradient touches.
        coordinate_free: It only adds tangent vectors, and scales them by numbers that come from
            `context`. It may then get them in other coordinates, and needs no projection.
        pure: It neither writes into its arguments nor keeps one as a slot, and draws no random
            numbers. It then needs no copies.
        longest: Gives, from the stepper, a bound on the length of a direction; if the rule is
            `per_element`, on each entry. An accelerator plans its retraction by it.
    """

    def mark(direction: Method) -> Method:
        direction.promises = Promises(pointwise, coordinate_free, pure, longest)  # type: ignore[attr-defined]
        return direction

    return mark


@dataclass(frozen=True)
class Rule(Configurable):
    """A recurrence that turns gradients into directions, knowing nothing of retractions."""

    manifold: Manifold
    _: KW_ONLY
    weight_decay: float = 0.0
    nonfinite: Literal["raise", "skip"] = "raise"

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        """What the rule keeps for a tensor of this shape, by name. By default, nothing."""
        return {}

    def direction(self, g: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        """The direction to move against, and the new value of every slot in `state`.

        `g` is the Riemannian gradient of one whole tensor, in the point's own coordinates. The step
        projects the direction onto the tangent space.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has no rule; use one such as Adam, or give it a `direction`"
        )

    @property
    def per_element(self) -> bool:
        """Whether `context.square` keeps the entries apart on every manifold."""
        return False

    @property
    def draws_noise(self) -> bool:
        """Whether `direction` may call `context.noise`, whose seed the state then holds."""
        return False

    @property
    def per_tensor(self) -> bool:
        """Whether an optimizer takes a plain weight for one point, and not each of its entries."""
        return False
