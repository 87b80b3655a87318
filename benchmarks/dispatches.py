"""The operations that one eager optimizer step dispatches on an accelerator, beside the peers'.

Views are not counted, since they launch nothing. Constrained weights are on the meta device. Plain
ones are on the CPU, on the path for accelerators, since torch's fused SGD has no meta kernel.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import manopt
from manopt.manifolds import _host

RULES = {"Adam": {}, "SGD": {"momentum": 0.9}, "RMSprop": {}}
PRECISIONS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "aten" and not op.is_view:
            self.names.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


def operations(step):
    """Of the second call."""
    step()
    with Operations() as seen:
        step()
    return seen.names


def with_gradients(weights):
    for weight in weights:
        weight.grad = torch.ones(weight.shape, dtype=weight.dtype, device=weight.device)
    return weights


def constrained(manifold, rule, count, batch=(), lr=1e-3):
    """Our operations and geoopt's, for `count` weights."""
    import geoopt

    theirs = geoopt.Sphere() if isinstance(manifold, manopt.Sphere) else geoopt.EuclideanStiefel()
    values = torch.empty(count, *batch, *manifold.shape, device="meta")
    ours = with_gradients([torch.nn.Parameter(x.clone()) for x in values])
    peers = with_gradients([geoopt.ManifoldParameter(x.clone(), manifold=theirs) for x in values])
    name, options = f"Riemannian{rule}", RULES[rule]
    like_theirs = options | ({"second_moment": "point"} if rule == "Adam" else {})
    optimizers = (
        getattr(manopt.optim, name)([{"params": ours, "manifold": manifold}], lr, **like_theirs),
        getattr(geoopt.optim, name)(peers, lr, **options),
    )
    return [operations(optimizer.step) for optimizer in optimizers]


def plain(rule, dtype, scaled=False, count=100, **options):
    """Our operations and torch's, for `count` weights of as many shapes. Torch's is on a GPU's
    default, `foreach`; it refuses to unscale float16."""
    options = RULES[rule] | options

    def step(make, **more):
        weights = [torch.nn.Parameter(torch.ones(3, 1 + i, dtype=dtype)) for i in range(count)]
        optimizer = make(with_gradients(weights), 1e-3, **options, **more)
        if not scaled:
            return optimizer.step
        scaler = torch.amp.GradScaler("cpu", init_scale=2)
        scaler.scale(torch.ones(()))
        return lambda: (scaler.step(optimizer), scaler.update())

    with mock.patch.object(_host, "CPU_IS_HOST", False):
        ours = operations(step(getattr(manopt.optim, f"Riemannian{rule}")))
    theirs = []
    with contextlib.suppress(ValueError):
        theirs = operations(step(getattr(torch.optim, rule), foreach=True))
    return ours, theirs


def run():
    yield "| Weights | Rule | Ours | geoopt's |\n| --- | --- | ---: | ---: |"
    for count in (1, 50):
        for manifold in (manopt.Sphere(64), manopt.Stiefel(64, 8)):
            for rule in ("Adam", "SGD"):
                ours, theirs = map(len, constrained(manifold, rule, count))
                yield f"| {count} on `{manifold!r}` | {rule} | {ours} | {theirs} |"
    yield f"\n| 100 plain weights | {' | '.join(RULES)} |\n| --- |{' ---: |' * len(RULES)}"
    for dtype, scaled in [*((dtype, False) for dtype in PRECISIONS), (torch.float32, True)]:
        title = str(dtype).removeprefix("torch.") + ", with `GradScaler`" * scaled
        cells = ["{} ({})".format(*map(len, plain(rule, dtype, scaled))) for rule in RULES]
        yield f"| {title} | {' | '.join(cells)} |"
