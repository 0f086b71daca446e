# %% [markdown]
# # Image patches
#
# **Given a badly corrupted 10×10 patch of a photograph, what could the clean patch have been?**
#
# The answer is a distribution over 100 pixels, which depend strongly on one another. We learn
# which pixels to link, fit a kernel mixture along those links, and let convolutions read the image.
# The photographs ship in scikit-image, and are CC0, public domain or free of known restrictions.

# %%
import argparse
import sys
import time
import warnings

import matplotlib.pyplot as plt
import numpy as np
import skimage

import lightnson as ln

parser = argparse.ArgumentParser(description="Fit p(clean patch | corrupted patch).")
parser.add_argument("--backend", help="cpu (the default), gpu or numpy")
parser.add_argument("--quick", action="store_true", help="a smaller, rougher run")
parser.add_argument("--figure", default="patches.png", help="where to save the picture")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)  # a notebook has its own
ROWS, EPOCHS = (1_600, 3) if args.quick else (24_000, 5)

# %% [markdown]
# ## The data
#
# `y` is the clean patch. A pixel has 256 grey levels, so we add uniform noise of one level to
# make it continuous. `x` is `y` with Gaussian noise, and with 30% of its pixels then turned black
# or white. The test patches come from two photographs that the model never sees.

# %%
SIDE = 10
rng = np.random.default_rng(0)


def patches(photographs: list[str], n: int) -> tuple[np.ndarray, np.ndarray]:
    """Return n corrupted patches and the clean ones, each as a row of values in [0, 1]."""
    cut = []
    for name in photographs:
        image = getattr(skimage.data, name)()
        grey = np.round(255 * skimage.color.rgb2gray(image)) if image.ndim == 3 else image
        windows = np.lib.stride_tricks.sliding_window_view(grey, (SIDE, SIDE))
        corners = rng.integers(windows.shape[:2], size=(n // len(photographs), 2))
        cut.append(windows[*corners.T].reshape(-1, SIDE * SIDE))
    levels = rng.permutation(np.vstack(cut))
    clean = (levels + rng.random(levels.shape)) / 256
    noisy = np.clip(rng.normal(clean, 0.1), 0, 1)
    return np.where(rng.random(clean.shape) < 0.3, rng.integers(2, size=clean.shape), noisy), clean


X, y = patches(["astronaut", "brick", "chelsea", "coins", "gravel", "rocket"], ROWS)
X_test, y_test = patches(["camera", "coffee"], ROWS // 8)

# %% [markdown]
# ## The graph
#
# `learn_graph` links the pixels that tell most about each other: the maximum spanning tree of
# their mutual information. It is not told where the pixels lie, yet it finds neighbours.

# %%
tree = ln.learn_graph(y)
ends = np.stack(np.divmod(tree.edges, SIDE), axis=-1)  # (edge, parent or child, row or column)
neighbours = np.abs(ends[:, 0] - ends[:, 1]).sum(axis=1) == 1
print(f"{neighbours.sum()} of the tree's {len(tree.edges)} edges join neighbouring pixels")

# %% [markdown]
# ## Three models
#
# One independent Gaussian for each pixel is what a network trained on squared error believes.
# The second model gives each pixel a mixture of kernels that follows its parent in the tree.
# The third chooses its own graph, with up to ten parents, and is told that x and y are images.
# So it reads x with convolutions, and what it learns at one pixel serves all the others.
# The score is the mean log density of the held-out patches. It is positive because a density,
# unlike a probability, exceeds 1 wherever it is narrow.

# %%
common = {"n_members": 1, "max_epochs": EPOCHS, "backend": args.backend, "random_state": 0}
gaussian = ln.NSON(
    graph="independent", n_kernels=1, kernel="gaussian", output_transform=None, **common
)
grid = ln.Grid((SIDE, SIDE))
model = ln.NSON(input_grid=grid, output_grid=grid, **common)
models = {
    "independent Gaussians": gaussian,
    "mixtures on the tree": ln.NSON(graph=tree, n_kernels=8, **common),
    "mixtures on the grid": model,
}
for name, estimator in models.items():
    start = time.perf_counter()
    score = estimator.fit(X, y).score(X_test, y_test)
    print(f"{name:22} {score:6.1f} nats a patch, in {time.perf_counter() - start:.0f} s")

# %% [markdown]
# ## What it believes
#
# We ask the third model. Each sample is one patch that could have been, and has the texture of a
# photograph; in the Gaussian's sample, every pixel varies alone.
#
# The edges that show through the noise are in the mean and in the samples. Where the samples
# differ, x does not tell. A denoiser could give the mean, but not how likely a patch is.

# %%
by_contrast = np.argsort(y_test.std(axis=1))
shown = by_contrast[(np.array([0.5, 0.85, 0.94, 0.97, 0.99]) * len(y_test)).astype(int)]
posterior = model.posterior(X_test[shown])
samples = posterior.sample(2, random_state=0)
columns = {
    "corrupted": X_test[shown],
    "clean": y_test[shown],
    "mean": posterior.mean(),
    **{f"sample {i}": sample for i, sample in enumerate(samples, 1)},
    "Gaussian's\nsample": gaussian.posterior(X_test[shown]).sample(1, random_state=0)[0],
}

# %% [markdown]
# ## What if some pixels were known?
#
# The same model answers questions that it was never trained for. We reveal a quarter of the clean
# pixels, and NaN marks the rest. The mean gets sharper, because the graph carries each known pixel
# to its neighbours.
#
# This answer comes from weighted particles. So much evidence leaves only some of them with weight,
# and the library would warn that the answer is rough. It is good enough for a picture.

# %%
revealed = (np.indices((SIDE, SIDE)) % 2).all(axis=0).ravel()
known = np.where(revealed, y_test[shown], np.nan)
informed = posterior.condition(known)
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "the importance weights are weak")
    columns |= {"25 clean\npixels": known, "mean,\ngiven those": informed.mean()}

# %%
figure = plt.figure(figsize=(12.5, 5), layout="constrained")
left, right = figure.subfigures(1, 2, width_ratios=[5, 8])
row, column = np.divmod(np.arange(SIDE * SIDE), SIDE)
axes = ln.plot.graph(tree, positions=np.column_stack([column, -row]), ax=left.subplots())
axes.set_title("The tree that learn_graph finds")
table = right.subplots(len(shown), len(columns), subplot_kw={"xticks": [], "yticks": []})
for panels, (title, images) in zip(table.T, columns.items(), strict=True):
    panels[0].set_title(title, fontsize=10)
    for panel, image in zip(panels, images, strict=True):
        panel.set_facecolor("lightblue")  # it shows through where a pixel is NaN
        panel.imshow(image.reshape(SIDE, SIDE), cmap="gray", vmin=0, vmax=1)
figure.savefig(args.figure, dpi=90)
print(f"saved {args.figure}")
