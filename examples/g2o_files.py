"""Reading 2D and 3D pose graphs in the text format of g2o."""

import heapq
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation

# The dimension of space, and how many ids and then numbers follow the tag.
RECORDS = {
    "VERTEX_SE2": (2, 1, 3),
    "EDGE_SE2": (2, 2, 3 + 6),
    "VERTEX_SE3:QUAT": (3, 1, 7),
    "EDGE_SE3:QUAT": (3, 2, 7 + 21),
}


class Graph(NamedTuple):
    """Poses in the order of their ids. Edge e has measured `poses[i[e]]⁻¹ poses[j[e]]`."""

    poses: torch.Tensor
    i: torch.Tensor
    j: torch.Tensor
    motions: torch.Tensor
    #: The inverse covariance of each motion, with the rotation first, as `vee` has it.
    information: torch.Tensor
    #: The poses that FIX lines name.
    fixed: torch.Tensor


def read_g2o(path):
    """Raises `ValueError` for a file that is no pose graph. One of edges alone gets a start."""
    n, vertices, edges, fixed = _records(Path(path).read_text("utf-8-sig").splitlines())
    ends = [id_ for pair, _ in edges for id_ in pair]
    ids = sorted([id_ for (id_,), _ in vertices] or {*ends})
    places = {id_: place for place, id_ in enumerate(ids)}
    if len(places) < len(ids):
        raise ValueError("two vertices have the same id")
    if missing := {*ends, *fixed} - places.keys():
        raise ValueError(f"the pose {min(missing)} is named, but has no VERTEX line")
    ends, fixed = (torch.tensor([places[a] for a in own]).long() for own in (ends, fixed))
    given, measured = (np.array([values for _, values in a]) for a in (sorted(vertices), edges))
    i, j, motions = ends[::2], ends[1::2], _poses(measured, n)
    poses = _poses(given, n) if vertices else _chained(len(ids), i.tolist(), j.tolist(), motions)

    dim = n * (n + 1) // 2
    rows, columns = np.triu_indices(dim)
    information = np.zeros((len(edges), dim, dim))
    information[:, rows, columns] = information[:, columns, rows] = measured[:, -len(rows) :]
    information = torch.from_numpy(information).roll((-n, -n), (1, 2))
    return Graph(poses, i, j, motions, information, fixed)


def _chained(count, i, j, motions):
    """Poses that agree with a spanning tree, which takes the odometry before any loop closure."""
    neighbours = [[] for _ in range(count)]
    for edge, (a, b) in enumerate(zip(i, j, strict=True)):
        neighbours[a].append((abs(a - b), edge, b))
        neighbours[b].append((abs(a - b), edge, a))
    poses, inverses = {}, motions.inverse()
    for root in (a for a in range(count) if a not in poses):
        poses[root] = torch.eye(motions.shape[-1]).to(motions)
        frontier = sorted(neighbours[root])
        while frontier:
            _, e, new = heapq.heappop(frontier)
            if new not in poses:
                poses[new] = poses[i[e]] @ motions[e] if new == j[e] else poses[j[e]] @ inverses[e]
                for step in neighbours[new]:
                    heapq.heappush(frontier, step)
    return torch.stack([poses[a] for a in range(count)])


def _records(lines):
    """The dimension; the ids and numbers of each vertex and of each edge; and the fixed ids."""
    dimensions, vertices, edges, fixed = set(), [], [], []
    for number, line in enumerate(lines, 1):
        tag, *words = line.partition("#")[0].split() or [None]
        try:
            if tag == "FIX":
                fixed += map(int, words)
            elif tag in RECORDS:
                n, ids, count = RECORDS[tag]
                values = [float(word) for word in words[ids:]]
                if len(values) != count or not np.isfinite(values).all():
                    raise ValueError(f"{tag} needs {ids + count} finite numbers")
                dimensions.add(n)
                (vertices if ids == 1 else edges).append(([*map(int, words[:ids])], values))
            elif tag is not None and not tag.startswith("PARAMS_"):  # No pose edge uses those.
                raise ValueError(f"{tag:.30} is not one of {', '.join(RECORDS)} and FIX")
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
    if not edges:
        raise ValueError("it has no edges")
    if len(dimensions) > 1:
        raise ValueError("it mixes 2D and 3D poses")
    return dimensions.pop(), vertices, edges, fixed


def _poses(values, n):
    matrices = np.tile(np.eye(n + 1), (len(values), 1, 1))
    turns = (
        Rotation.from_quat(values[:, 3:7]) if n == 3 else Rotation.from_euler("z", values[:, 2:3])
    )
    matrices[:, :n, :n], matrices[:, :n, n] = turns.as_matrix()[:, :n, :n], values[:, :n]
    return torch.from_numpy(matrices)
