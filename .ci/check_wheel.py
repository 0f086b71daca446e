"""Check that the installed package is whole, and fits a model away from the checkout."""

import importlib.util
import sys
from pathlib import Path

import numpy as np

import lightnson as ln


def sources(folder: Path) -> set[Path]:
    """Return the Python and CUDA files below a folder."""
    return {path.relative_to(folder) for kind in ("*.py", "*.cu") for path in folder.rglob(kind)}


checkout, installed = Path(sys.argv[1]).resolve(), Path(ln.__file__).resolve().parent
assert checkout not in installed.parents, "lightnson was imported from the checkout"
missing = sources(checkout / "lightnson") - sources(installed)
assert not missing, f"the wheel lacks {missing}"
assert (installed / "py.typed").exists()
for name in "tests", "torch", "jax", "sklearn", "pandas", "cupy", "matplotlib":
    assert importlib.util.find_spec(name) is None, f"the wheel installed {name}"

rng = np.random.default_rng(0)
x = rng.normal(size=(1000, 2))
y = np.cumsum(x + 0.1 * rng.normal(size=x.shape), axis=1)
ln.NSON(n_members=2, random_state=0).fit(x[200:], y[200:]).save("model.npz")
score = ln.load("model.npz").score(x[:200], y[:200])
assert score > 1.5, f"the score is {score:.2f}, where the true density has 1.77"
print(f"the wheel is whole, and its model scores {score:.2f}")
