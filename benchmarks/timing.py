"""Interleaved timing, and the table of results."""

import statistics
import time
from dataclasses import dataclass

import torch

#: The relative error of the cost that a solve must reach.
GAP = 1e-10


@dataclass
class Timing:
    rounds: list

    @property
    def median(self):
        return statistics.median(self.rounds)

    def speedup_over(self, other):
        """The median ratio within a round, which cancels drift in the machine's speed."""
        return statistics.median(b / a for a, b in zip(self.rounds, other.rounds, strict=True))


def race(contenders, rounds, device):
    """Time each callable once to warm up, then in turn for each round."""

    def seconds(function):
        wait(device)
        began = time.perf_counter()
        function()
        wait(device)
        return time.perf_counter() - began

    timings = {name: Timing([]) for name in contenders}
    for function in contenders.values():
        function()
    for _ in range(rounds):
        for name, function in contenders.items():
            timings[name].rounds.append(seconds(function))
    return timings


def wait(device):
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def progress(start, end, grad):
    """How far the linear cost with this gradient has fallen."""
    return ((start.cpu() - end.detach().cpu()).double() * grad.cpu()).sum()


def require(condition, message):
    """A time counts only with a right result."""
    if not condition:
        raise SystemExit(f"wrong result: {message}")


def loosest(solve, settings, message):
    """The first setting at which `solve` reaches the gap."""
    setting = next((s for s in settings if solve(s) <= GAP), None)
    require(setting is not None, message)
    return setting


HEADER = (
    "| Workload | Mode | Peer | Peer's time | Our time | Ratio | POGO | Over floor |\n"
    "| --- | --- | --- | ---: | ---: | ---: | ---: | --- |"
)


def rows(title, timings, steps, modes, floor=None):
    """A table row for each of our modes: against the fastest peer, POGO, and the named floor."""
    others = [name for name in timings if name not in (*modes, "POGO", floor)]
    peer = min(others, key=lambda name: timings[name].median, default=None)
    for mode in modes:
        ours = timings[mode]
        cells = [
            *(title, mode, peer or ""),
            duration(timings[peer].median / steps) if peer else "",
            duration(ours.median / steps),
            f"{ours.speedup_over(timings[peer]):.1f}" if peer else "",
            f"{ours.speedup_over(timings['POGO']):.1f}" if "POGO" in timings else "",
            f"{timings[floor].speedup_over(ours):.1f} × {floor}" if floor else "",
        ]
        yield f"| {' | '.join(cells)} |"


def duration(seconds):
    return (
        f"{seconds * 1e6:.0f} µs"
        if seconds < 1e-3
        else f"{seconds * 1e3:.1f} ms"
        if seconds < 1
        else f"{seconds:.1f} s"
    )
