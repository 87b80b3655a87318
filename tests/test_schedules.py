import pickle

import pytest
import torch
from torch.optim import lr_scheduler

from manopt import schedules


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (schedules.constant(0.3), lambda o: lr_scheduler.ConstantLR(o, 1.0)),
        (schedules.step(0.3, 4, 0.5), lambda o: lr_scheduler.StepLR(o, 4, 0.5)),
        (schedules.exponential(0.3, 0.9), lambda o: lr_scheduler.ExponentialLR(o, 0.9)),
        (schedules.cosine(0.3, 20, 0.01), lambda o: lr_scheduler.CosineAnnealingLR(o, 20, 0.01)),
        (schedules.warmup(0.3, 5), lambda o: lr_scheduler.LinearLR(o, 1 / 5, total_iters=4)),
    ],
)
def test_agrees_with_torch_after_pickling(ours, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    scheduler, ours = theirs(optimizer), pickle.loads(pickle.dumps(ours))
    for i in range(21):
        assert ours(i) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


def test_values_that_torch_has_no_scheduler_for():
    assert [schedules.inverse_sqrt(6.0)(i) for i in (0, 3, 8)] == [6, 3, 2]
    assert schedules.inverse_sqrt(6.0, timescale=10)(30) == 3
    assert schedules.cosine(1.0, 10, 0.25)(1000) == 0.25
    warm = schedules.warmup(schedules.exponential(4.0, 0.5), 2)
    assert [warm(i) for i in range(5)] == [2, 4, 4, 2, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: schedules.constant(-1), "lr must be"),
        (lambda: schedules.step(1, 0), "step_size must be"),
        (lambda: schedules.cosine(1, 0), "num_steps must be"),
        (lambda: schedules.warmup(-1, 3), "schedule must be"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
