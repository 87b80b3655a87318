"""Recover a planted low-rank matrix from a few of its entries, without ever forming it."""

import numpy as np
import scipy.sparse
import torch
from common import arguments, save_plot
from scipy.sparse.linalg import svds

import manopt

parser = arguments(__doc__, "matrix_completion")
parser.add_argument("--size", type=int, default=5000, help="the number of rows, and of columns")
parser.add_argument("--rank", type=int, default=5)
args = parser.parse_args()
n, rank = args.size, args.rank
if not 1 <= rank <= n // 20:
    parser.error("--rank must be from 1 to a twentieth of --size")

manifold = manopt.FixedRank(n, n, rank)
rng = np.random.default_rng(0)
left, right = rng.normal(size=(2, n, rank))


def sample(places):
    rows, columns = np.divmod(places, n)
    values = np.einsum("ik,ik->i", left[rows], right[columns])
    return [torch.as_tensor(a, device=args.device) for a in (rows, columns, values)]


def squared_error(x, rows, columns, values):
    return (manifold.entries(x, rows, columns) - values).square().sum() / values.square().sum()


count = 5 * manifold.dim  # Five entries for each unknown.
places = rng.choice(n * n, count + count // 20, replace=False)
seen, held_out = sample(np.sort(places[:count])), sample(places[count:])

# Start from the leading singular vectors of the entries seen, clipped so that no single one leads.
# From a random point, the solver may fit them with a matrix that is huge elsewhere.
rows, columns, values = (a.cpu().numpy() for a in seen)
clipped = values.clip(-values.std(), values.std())
sparse = scipy.sparse.csr_matrix((clipped * (n * n / count), (rows, columns)), (n, n))
u, s, vt = svds(sparse, rank, v0=np.ones(n))
start = manifold.from_factors(u * s, vt.T).to(args.device)

print(f"{n} x {n}, rank {rank}, from {count} entries ({count / n**2:.2%})")
errors = [squared_error(start, *held_out)]
result = manopt.minimize(
    lambda x: squared_error(x, *seen),
    manifold,
    start,
    method="cg",  # L-BFGS would transport all its pairs of tangent vectors at every step.
    callback=lambda i, x, entry: errors.append(squared_error(x, *held_out)),
)
curves = {"seen": result.history.cost.sqrt(), "held out": torch.stack(errors).sqrt().cpu()}
print(f"{result.iterations} iterations. {result.message}")
for name, curve in curves.items():
    print(f"relative error on the entries {name}: {curve[-1]:.1e}")
save_plot(args.plot, {f"completion, {n} × {n}, rank {rank}": curves}, "relative error")
