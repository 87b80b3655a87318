"""The digits by their covariance descriptors: an SPD network beside two plain classifiers."""

import torch
from common import arguments, save_plot
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import manopt
from manopt.nn import BiMap, LogEig, ReEig, SPDBatchNorm

parser = arguments(__doc__, "spd_classifier")
parser.add_argument("--epochs", type=int, default=8)
args = parser.parse_args()
digits = load_digits()
split = train_test_split(
    digits.images.astype("float32") / 16, digits.target, random_state=0, stratify=digits.target
)
train_x, test_x, train_y, test_y = (torch.tensor(part, device=args.device) for part in split)


def descriptors(images):
    """Over an image's pixels, the 11 × 11 covariance of the 3 × 3 patch and of the ink's place."""
    patches = nn.functional.unfold(images[:, None], 3, padding=1)
    places = torch.cartesian_prod(*[torch.linspace(-1, 1, 8, device=images.device)] * 2)
    features = torch.cat([patches, places.T * images.flatten(1)[:, None]], 1)
    centred = features - features.mean(-1, keepdim=True)
    return centred @ centred.mT / 63


def plain(inputs):
    """Logistic regression on standardised features."""
    return nn.Flatten(), nn.BatchNorm1d(inputs, momentum=0.3), nn.Linear(inputs, 10)


models = {
    "SPD network": (descriptors, [BiMap(11, 10), ReEig(), SPDBatchNorm(10), LogEig(), *plain(100)]),
    "linear, descriptors": (descriptors, plain(121)),
    "linear, pixels": (torch.clone, plain(64)),
}
curves = {}
for name, (describe, layers) in models.items():
    model, data = nn.Sequential(*layers).to(args.device), describe(train_x)
    optimizer, losses = manopt.optim.RiemannianAdam(model, lr=2e-2), []
    for _ in range(args.epochs):
        for batch in torch.randperm(len(data), device=args.device).tensor_split(11):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(data[batch]), train_y[batch])
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
    curves[name] = torch.stack(losses).cpu()
    with torch.no_grad():
        accuracy = (model.eval()(describe(test_x)).argmax(1) == test_y).float().mean()
    print(f"{name:<19}  test accuracy: {accuracy:.3f}")
save_plot(args.plot, {"digits": curves}, "training loss")
