"""The digits through a narrow hyperbolic network, beside a plain one of the same size."""

import torch
from common import arguments, save_plot
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import manopt

parser = arguments(__doc__, "hyperbolic_classifier")
parser.add_argument("--dim", type=int, default=4, help="the dimension in which to classify")
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--model", choices=["PoincareBall", "Lorentz"], default="PoincareBall")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
digits = load_digits()
images = (digits.data / 16).astype("float32")
split = train_test_split(images, digits.target, random_state=0, stratify=digits.target)
train_x, test_x, train_y, test_y = (torch.tensor(part, device=args.device) for part in split)


def plain():
    return [nn.Linear(16, args.dim), nn.Linear(args.dim, 10)]


def hyperbolic():
    """It has one number more to learn: the curvature, which its two spaces share."""
    model, curvature = getattr(manopt, args.model), manopt.Curvature(1.0)
    wide, narrow = model(16, curvature), model(args.dim, curvature)
    return [
        manopt.nn.ToHyperbolic(wide, max_norm=4),
        manopt.nn.HyperbolicLinear(wide, narrow, max_norm=6),
        manopt.nn.HyperbolicLogits(narrow, 10),
    ]


curves = {}
for head in (plain, hyperbolic):
    torch.manual_seed(args.seed)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16), *head()).to(args.device)
    # No weight of these layers is constrained, so torch's optimizers serve.
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
    losses = []
    for _ in range(args.epochs):
        for batch in torch.randperm(len(train_x), device=args.device).tensor_split(11):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(train_x[batch]), train_y[batch])
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        schedule.step()
    curves[head.__name__] = torch.stack(losses).cpu()

    accuracy = (model(test_x).argmax(1) == test_y).float().mean()
    size = sum(weight.numel() for weight in model.parameters())
    print(f"{head.__name__:<10}  test accuracy: {accuracy:.3f}  parameters: {size}")
print(f"learned c: {model[-1].curvature():.2f}")
save_plot(args.plot, {"digits": curves}, "training loss")
