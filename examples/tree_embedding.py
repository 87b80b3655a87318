"""Embed a tree in the Poincaré disk, after Nickel and Kiela (2017), and in the plane.

Each node should be nearer to its ancestors and descendants than to any other node.
"""

import torch
from common import arguments
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from sklearn.metrics import label_ranking_average_precision_score

import manopt

parser = arguments(__doc__, "tree_embedding")
parser.add_argument("--depth", type=int, default=4, choices=range(2, 7), help="of the ternary tree")
parser.add_argument("--steps", type=int, default=1000, help="a deeper tree needs more")
args = parser.parse_args()

n = (3 ** (args.depth + 1) - 1) // 2
parents = (torch.arange(n) - 1).clamp_min(0) // 3
related = torch.eye(n, dtype=torch.bool)
for node in range(1, n):
    related[node] |= related[parents[node]]
related = related | related.T
others = ~torch.eye(n, dtype=torch.bool)
pairs = (related & others)[1:].nonzero() + torch.tensor([1, 0])  # The root has no strangers.


def embed(manifold, lr):
    layer = torch.nn.Embedding(n, 2, sparse=True, dtype=torch.float64, device=args.device)
    torch.nn.init.uniform_(layer.weight, -1e-3, 1e-3)
    manopt.nn.constrain(layer, "weight", manifold)
    optimizer = manopt.optim.RiemannianAdam(layer, lr=lr)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, args.steps, cycle_momentum=False)
    for _ in range(args.steps):
        batch = pairs[torch.randint(len(pairs), (128,))]
        strangers = torch.multinomial((~related[batch[:, 0]]).float(), 10, replacement=True)
        x = layer(torch.cat([batch, strangers], 1).to(args.device))
        loss = -(-manifold.dist(x[:, :1], x[:, 1:])).log_softmax(1)[:, 0].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return layer.weight.detach().cpu()


def mean_average_precision(distances):
    truth, scores = (a[others].reshape(n, n - 1)[1:] for a in (related, -distances))
    return label_ranking_average_precision_score(truth.numpy(), scores.numpy())


figure = Figure(figsize=(11, 5.7), layout="constrained")
spaces = {"Poincaré": (manopt.PoincareBall(2), 0.1), "Euclidean": (manopt.Euclidean(2), 0.3)}
panels = figure.subplots(1, 2)
for axes, (name, (manifold, lr)) in zip(panels, spaces.items(), strict=True):
    x = embed(manifold, lr)
    score = mean_average_precision(manifold.dist(x[:, None], x))
    print(f"{name:<9} {n} nodes  mean average precision: {score:.3f}")
    axes.add_collection(LineCollection(torch.stack([x, x[parents]], 1).numpy(), colors="0.7"))
    axes.scatter(*x.T, c=related.tril().sum(1), s=16, zorder=2)
    axes.set(title=f"{name}, mean average precision {score:.2f}", aspect="equal")
panels[0].add_patch(Circle((0, 0), 1, fill=False))
args.plot.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(args.plot, dpi=120)
print(f"Saved {args.plot}")
