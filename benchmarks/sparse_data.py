"""Pose graphs from g2o files and bundle adjustment from BAL files, as `Residuals`."""

from typing import NamedTuple

import numpy as np
import torch

import manopt
from examples import g2o_files


class Graph(NamedTuple):
    """Poses, and for each edge its ends, its measured motion and its two weights."""

    poses: torch.Tensor
    i: torch.Tensor
    j: torch.Tensor
    motions: torch.Tensor
    kappa: torch.Tensor
    tau: torch.Tensor

    def residuals(self):
        """Their squares sum to Σ κ‖Rj − Ri Rij‖² + τ‖tj − ti − Ri tij‖²."""
        n = self.poses.shape[-1] - 1
        roots = torch.stack([self.kappa] * n + [self.tau], -1).sqrt().unsqueeze(1)

        def chordal(first, second):
            return ((second[:, :n] - first[:, :n] @ self.motions) * roots).flatten(1)

        return manopt.Residuals(chordal, self.i, self.j)


def read_g2o(path):
    graph = g2o_files.read_g2o(path)
    n = graph.poses.shape[-1] - 1
    shift, turn = (
        graph.information[:, own, own].inverse().diagonal(0, 1, 2).sum(-1)
        for own in (slice(-n, None), slice(-n))
    )
    return Graph(*graph[:4], (1.5 if n == 3 else 1) / turn, n / shift)


class Bundle(NamedTuple):
    """Cameras (rotation vector, shift, focal length and two distortions), and what they see."""

    cameras: torch.Tensor
    points: torch.Tensor
    i: torch.Tensor
    j: torch.Tensor
    pixels: torch.Tensor

    def problem(self):
        """The residuals, the manifold and the start, with each camera's rotation on SO(3)."""
        rotations = manopt.SpecialOrthogonal(3)

        def reproject(camera, point):
            turn, rest = camera
            seen = (turn * point.unsqueeze(1)).sum(-1) + rest[:, :3]
            p = -seen[:, :2] / seen[:, 2:]
            square = p.square().sum(-1, keepdim=True)
            return (
                rest[:, 3:4] * (1 + square * (rest[:, 4:5] + square * rest[:, 5:])) * p
                - self.pixels
            )

        camera = manopt.Product((rotations, manopt.Euclidean(6)))
        turns = rotations.group_exp(rotations.hat(self.cameras[:, :3]))
        return (
            manopt.Residuals(reproject, ("camera", self.i), ("point", self.j)),
            manopt.Product({"camera": camera, "point": manopt.Euclidean(3)}),
            {"camera": (turns, self.cameras[:, 3:]), "point": self.points},
        )


def read_bal(path):
    numbers = torch.from_numpy(np.array(path.read_text("utf-8").split(), dtype=np.float64))
    cameras, points, views = numbers[:3].long().tolist()
    seen, cameras, points = numbers[3:].split([4 * views, 9 * cameras, 3 * points])
    seen = seen.view(-1, 4)
    return Bundle(cameras.view(-1, 9), points.view(-1, 3), *seen[:, :2].long().T, seen[:, 2:])
