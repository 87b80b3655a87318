"""A small convolutional network on the digits, with and without orthogonal layers."""

import torch
from common import arguments, save_plot
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import manopt

parser = arguments(__doc__, "orthogonal_network")
parser.add_argument("--epochs", type=int, default=15)
args = parser.parse_args()
digits = load_digits()
images = (digits.images[:, None] / 16).astype("float32")
split = train_test_split(images, digits.target, random_state=0, stratify=digits.target)
train_x, test_x, train_y, test_y = (torch.tensor(part, device=args.device) for part in split)


def constraint_error(layer):
    """How far the singular values of the flattened weight are from 1."""
    return (torch.linalg.svdvals(layer.weight.detach().flatten(1)) - 1).abs().max().item()


curves = {}
for name in ("unconstrained", "orthogonal"):
    torch.manual_seed(0)
    first, second, hidden = nn.Conv2d(1, 16, 3), nn.Conv2d(16, 32, 3), nn.Linear(128, 64)
    model = nn.Sequential(
        *(first, nn.ReLU(), second, nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), hidden, nn.ReLU(), nn.Linear(64, 10)),
    ).to(args.device)
    if name == "orthogonal":
        for layer in (first, second, hidden):
            manopt.nn.orthogonal(layer)
        # With moments for each element, the rate means what it does in torch's Adam.
        optimizer = manopt.optim.RiemannianAdam(model, lr=3e-3)
    else:
        optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    losses = []
    for _ in range(args.epochs):
        for batch in torch.randperm(len(train_x), device=args.device).tensor_split(21):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(train_x[batch]), train_y[batch])
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
    curves[name] = torch.stack(losses).cpu()

    accuracy = (model(test_x).argmax(1) == test_y).float().mean()
    error = max(map(constraint_error, (first, second, hidden)))
    print(f"{name:<13}  test accuracy: {accuracy:.3f}  constraint error: {error:.1e}")
save_plot(args.plot, {"digits": curves}, "training loss")
