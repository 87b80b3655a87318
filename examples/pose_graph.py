"""Correct a robot's path by its loop closures, when some of those are false.

Each edge of the graph has measured the motion between two poses. False closures are added, and the
graph is solved by plain squares and with a Cauchy loss. Both are compared with its solution
without them.
"""

import itertools

import torch
from common import Figure, arguments, save_figure
from g2o_files import Graph, read_g2o

import manopt


def simulated_graph(laps=4, steps=80):
    """Laps of a flower, with a start from the odometry alone."""
    group, k = manopt.SpecialEuclidean(2), torch.arange(laps * steps)
    angle = k.double() * 2 * torch.pi / steps
    place = torch.polar(10 + 2.5 * (5 * angle).cos() + 0.1 * angle, angle)
    heading = torch.gradient(place)[0].angle()
    truth = group.group_exp(group.hat(torch.stack([heading, 0 * angle, 0 * angle], -1)))
    truth[:, :2, 2] = torch.view_as_real(place)
    i, j = torch.cat([k[:-1], k[:-steps:2]]), torch.cat([k[1:], k[steps::2]])
    deviations = torch.tensor([0.02, 0.03, 0.03], dtype=truth.dtype).expand(len(i), 3)
    noise = group.group_exp(group.hat(deviations * torch.randn_like(deviations)))
    motions = group.inverse(truth[i]) @ truth[j] @ noise
    start = itertools.accumulate(motions[: len(k) - 1], torch.matmul, initial=truth[0])
    return Graph(torch.stack([*start]), i, j, motions, deviations.pow(-2).diag_embed(), k[:0])


def with_false_closures(graph, count):
    """Each repeats the measurement of some edge, between two poses that are chosen at random."""
    size, device = len(graph.poses), graph.poses.device
    i = torch.randint(size, (count,))
    j = (i + torch.randint(2, size - 1, (count,))) % size
    copied = torch.randint(len(graph.i), (count,))
    return graph._replace(
        i=torch.cat([graph.i, i.to(device)]),
        j=torch.cat([graph.j, j.to(device)]),
        motions=torch.cat([graph.motions, graph.motions[copied]]),
        information=torch.cat([graph.information, graph.information[copied]]),
    )


def edges(group, graph, chosen, loss=None):
    """The residual of an edge is the twist that it is off by, in standard deviations."""
    undo = group.inverse(graph.motions[chosen])
    values, vectors = torch.linalg.eigh(graph.information[chosen].cpu())
    whiten = (vectors * values.clamp_min(0).sqrt().unsqueeze(1)).to(undo)

    def twist(a, b):
        error = group.vee(group.group_log(undo @ group.inverse(a) @ b))
        return (error.unsqueeze(1) @ whiten).squeeze(1)

    return manopt.Residuals(twist, graph.i[chosen], graph.j[chosen], loss=loss)


def solve(graph, loss=None):
    """Odometry joins successive poses and is trusted. The loss is for the other edges."""
    group = manopt.SpecialEuclidean(graph.poses.shape[-1] - 1)
    odometry = (graph.i - graph.j).abs() == 1
    terms = [edges(group, graph, odometry), edges(group, graph, ~odometry, loss)]
    fixed = graph.fixed if len(graph.fixed) else graph.i[0]
    return manopt.least_squares(terms, group, graph.poses, fixed=fixed, max_time=args.seconds)


def draw(panels, reference, false):
    """`false` has the two ends of each false closure."""
    figure = Figure(figsize=(4.5 * len(panels), 5.6), layout="constrained")
    projection = "3d" if reference.shape[-1] == 4 else None
    row = figure.subplots(1, len(panels), subplot_kw={"projection": projection})
    for axes, (title, poses) in zip(row, panels.items(), strict=True):
        places = poses[:, :-1, -1].cpu()
        gaps = torch.full((len(false), 1, places.shape[-1]), torch.nan)
        wrong = torch.cat([places[false], gaps], 1).flatten(0, 1)
        axes.plot(*reference[:, :-1, -1].cpu().T, c="0.8", lw=2, label="without false closures")
        axes.plot(*wrong.T, c="tab:red", lw=0.6, label="false closures")
        axes.plot(*places.T, c="tab:blue", lw=0.8, label="path")
        axes.set(title=title, aspect="equal", adjustable="box" if projection else "datalim")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


parser = arguments(__doc__, "pose_graph")
parser.add_argument("data", nargs="?", help="a 2D or 3D .g2o file (default: a simulated robot)")
parser.add_argument("--outliers", type=int, default=10, help="how many false closures to add")
parser.add_argument("--scale", type=float, default=1, help="of the loss, in standard deviations")
parser.add_argument("--seconds", type=float, default=60, help="the limit for each solve")
args = parser.parse_args()
if args.outliers < 0 or not (0 < args.scale < torch.inf and args.seconds > 0):
    parser.error("--outliers must be at least 0, and --scale and --seconds positive")
try:
    clean = read_g2o(args.data) if args.data else simulated_graph()
except (OSError, ValueError) as error:
    parser.error(f"cannot use {args.data} as a g2o pose graph: {error}")
clean = Graph(*(a.to(args.device) for a in clean))
outliers = args.outliers if len(clean.poses) > 3 else 0
spoiled = with_false_closures(clean, outliers) if outliers else clean

print(f"{len(clean.poses)} poses, {len(clean.i)} edges and {outliers} false closures")
results = {
    "without them": solve(clean),
    "plain squares": solve(spoiled),
    "Cauchy loss": solve(spoiled, manopt.losses.Cauchy(args.scale)),
}
for title, result in results.items():
    ending = f"{result.status.name} after {result.iterations} iterations"
    print(f"  {title:<13}  cost: {result.cost:<12.7g} {ending}")

reference = results.pop("without them").x
panels = {"start": clean.poses} | {title: result.x for title, result in results.items()}
for title, poses in panels.items():
    distance = (poses - reference)[:, :-1, -1].norm(dim=-1).mean()
    print(f"  {title:<13}  mean distance from the path without them: {distance:.3g}")
false = torch.stack([spoiled.i, spoiled.j], -1)[len(clean.i) :].cpu()
save_figure(args.plot, draw(panels, reference, false))
