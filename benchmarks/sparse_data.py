"""Pose graphs from g2o files and bundle adjustment from BAL files, as `Residuals`."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation

import manopt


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


def _poses(values, n):
    matrices = np.tile(np.eye(n + 1), (len(values), 1, 1))
    turns = (
        Rotation.from_quat(values[:, 3:7]) if n == 3 else Rotation.from_euler("z", values[:, 2:3])
    )
    matrices[:, :n, :n], matrices[:, :n, n] = turns.as_matrix()[:, :n, :n], values[:, :n]
    return torch.from_numpy(matrices)


def read_g2o(path):
    lines = path.read_text("utf-8").splitlines()
    vertices, edges = (
        np.loadtxt([line.split(None, 1)[1] for line in lines if line.startswith(tag)], ndmin=2)
        for tag in ("VERTEX_SE", "EDGE_SE")
    )
    n, dim = (2, 3) if vertices.shape[1] == 4 else (3, 6)
    information = np.zeros((len(edges), dim, dim))
    rows, columns = np.triu_indices(dim)
    information[:, rows, columns] = information[:, columns, rows] = edges[:, -len(rows) :]
    shift, turn = (
        torch.from_numpy(np.linalg.inv(information[:, own, own]).trace(0, 1, 2))
        for own in (slice(n), slice(n, None))
    )
    vertices = vertices[vertices[:, 0].argsort()]
    i, j = torch.from_numpy(np.searchsorted(vertices[:, 0], edges[:, :2])).T
    kappa = (1.5 if n == 3 else 1) / turn
    return Graph(_poses(vertices[:, 1:], n), i, j, _poses(edges[:, 2:], n), kappa, n / shift)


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
