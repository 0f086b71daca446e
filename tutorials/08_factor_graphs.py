# %% [markdown]
# # Factor graphs
#
# **Which pixels of a photograph belong to the coins?**
#
# Here the outputs are labels, one for each pixel. We first write their distribution down by hand,
# as a factor graph, and ask it two questions. Then a conditional random field learns a better one.
# Last, the same ideas find a figure whose parts hang together by springs.
#
# The photograph, of Greek coins from Pompeii, ships in scikit-image and has no known copyright
# restrictions. Discrete models always run on the CPU, so there is no `--backend`.

# %%
import argparse
import sys

import matplotlib.pyplot as plt
import numpy as np
import skimage
from scipy import ndimage, stats

import lightnson as ln

parser = argparse.ArgumentParser(description="Segment a photograph.")
parser.add_argument("--quick", action="store_true", help="a smaller, rougher run")
parser.add_argument("--figure", default="coins.png", help="where to save the picture")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)  # a notebook has its own
EPOCHS = 10 if args.quick else 40

# %% [markdown]
# ## Energies by hand
#
# A factor graph gives each labeling an energy, and p ∝ exp(−energy), so lower is better. The
# energy is a sum of small factors, here of two kinds.
#
# - Each pixel pays for a label that does not suit its grey level. We take the cloth to be dark
#   and the coins bright, each with a normal distribution.
# - Each pair of neighbours pays a fixed price if their labels differ. This is the Potts energy.
#
# To make the neighbours matter, we add noise to the photograph.

# %%
rng = np.random.default_rng(0)
photograph = skimage.data.coins()[::2, ::2] / 255
photograph = rng.normal(photograph, 0.1)


def by_hand(picture: np.ndarray, price: float = 1.0) -> ln.FactorGraph:
    """Return the graph of a picture's labels: 0 for cloth, and 1 for coin."""
    unary = -stats.norm.logpdf(picture[..., None], loc=[0.27, 0.62], scale=0.16)  # (H, W, 2)
    return ln.FactorGraph.grid(unary, ln.Potts(price))


graph = by_hand(photograph)
print(graph)

# %% [markdown]
# ## The best labeling, and the doubt about it
#
# `map` finds the one most probable labeling. With two labels that attract each other this is a
# minimum cut, so the answer is exact, although there are 2 to the power of 29,184 labelings.
#
# `marginals` gives each pixel's probability of being a coin, summed over all those labelings. No
# exact method can afford that on so wide a grid, so it uses loopy belief propagation. Each result
# says how it was found.

# %%
best = graph.map()
print(f"map:       by {best.method}, exact: {best.exact}")
beliefs = graph.marginals(tol=1e-3)
print(f"marginals: by {beliefs.method}, exact: {beliefs.exact}, converged: {beliefs.converged}")

# %% [markdown]
# ## Learn the energies instead
#
# Our energies fail in the upper left, where the cloth is lit as brightly as some coins. We could
# go on tuning them, but a `CRF` learns them from labelled examples. Nobody has labelled this
# photograph, so we simulate scenes like it: discs on unevenly lit cloth.
#
# The CRF weighs whatever features we give it. Each pixel gets its grey level, smoothed a little,
# and the level of the darkest cloth nearby. Each edge gets the contrast across it, so that a
# border can be cheap where the picture has one.


# %%
def scene() -> tuple[np.ndarray, np.ndarray]:
    """Return a simulated picture of four discs, 48 pixels square, and its labels."""
    places = np.indices((48, 48)).transpose(1, 2, 0)
    cloth = rng.uniform(0.1, 0.5) + (places / 48 - 0.5) @ rng.normal(0, 0.08, 2)
    picture, labels = cloth, np.zeros(cloth.shape, int)
    for centre in rng.normal([(10, 10), (10, 38), (38, 10), (38, 38)], 2):
        disc = np.linalg.norm(places - centre, axis=-1) < rng.uniform(8, 12)
        relief = ndimage.gaussian_filter(rng.normal(0, 0.3, disc.shape), 0.8)
        picture = np.where(disc, cloth + rng.uniform(0.2, 0.5) + relief, picture)
        labels[disc] = 1
    return rng.normal(picture, 0.1), labels


def features(picture: np.ndarray) -> np.ndarray:
    """Return (H, W, 3), scaled to about unit size so that the penalty on weights is mild."""
    smooth = ndimage.gaussian_filter(picture, 1)
    darkest = ndimage.grey_opening(ndimage.gaussian_filter(picture, 2), 35)
    return 5 * np.dstack([picture, smooth, darkest])


def contrast(picture: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the steps in grey across the horizontal and the vertical edges."""
    smooth = ndimage.gaussian_filter(picture, 1)
    return tuple(10 * np.abs(np.diff(smooth, axis=axis)) for axis in (1, 0))


pictures, y = zip(*(scene() for _ in range(40)), strict=True)
X, edges = [features(p) for p in pictures], [contrast(p) for p in pictures]

# %% [markdown]
# For images, the margin is a better objective than the likelihood. It asks that the true labeling
# beat every other one, by more the more pixels they differ in. We hold ten scenes out, and compare
# with the energies that we wrote by hand. That is no even contest: ours have one feature, and were
# made for another picture. The point is that the CRF weighs more features with no tuning by us.

# %%
crf = ln.CRF(graph="grid", objective="max_margin", max_iter=EPOCHS, random_state=0)
crf.fit(X[:30], y[:30], edge_features=edges[:30])

graphs = {
    "by hand": [by_hand(picture) for picture in pictures[30:]],
    "learned": [crf.factor_graph(X[i], edge_features=edges[i]) for i in range(30, 40)],
}
accuracy = {}
for name, held_out in graphs.items():
    accuracy[name] = np.mean(np.array([g.map().labels for g in held_out]) == y[30:])
    print(f"{name}: {accuracy[name]:.1%} of the held-out scenes' pixels are right")

# %% [markdown]
# `crf.predict` would give those labels directly. We went through `factor_graph` to show that a CRF
# is only a maker of factor graphs: for any picture, of any size, it gives one that answers the same
# questions as ours. So back to the photograph. It now finds every coin, and errs mainly in
# the corners, whose dark rim is like nothing in the simulation.

# %%
learned = crf.factor_graph(features(photograph), edge_features=contrast(photograph)).map()
print(f"learned map: by {learned.method}, exact: {learned.exact}")

# %% [markdown]
# ## Parts on springs
#
# A label need not be a class. In a *pictorial structure* each variable is a part of a body, and its
# states are all the places in the picture. One factor says how much each place looks like the part,
# and a spring ties the part to the torso. The graph is a tree, so inference is exact.
#
# Our figures are five faint patterns of 3×3 pixels, hidden in noise.

# %%
SIDE = 32
RESTS = {"torso": (0, 0), "head": (-7, 0), "left": (-1, -7), "right": (-1, 7), "legs": (8, 0)}
LOOKS = rng.choice([-1.0, 1.0], (len(RESTS), 3, 3))


def hidden_figure() -> tuple[np.ndarray, np.ndarray]:
    """Return a picture, and each part's place in it as a flat index."""
    picture = rng.normal(size=(SIDE, SIDE))
    places = rng.integers(10, 22, 2) + rng.integers(-1, 2, (len(RESTS), 2)) + list(RESTS.values())
    for (row, column), look in zip(places, LOOKS, strict=True):
        picture[row - 1 : row + 2, column - 1 : column + 2] += look
    return picture, np.ravel_multi_index(places.T, picture.shape)


# %% [markdown]
# A `CRF` has no springs, so we describe the graph ourselves. A `FeatureGraph` is a factor graph
# with features in place of energies, and with a name for the weights of each factor. `LogLinear`
# learns those weights: here what each part looks like, and where each spring rests.


# %%
def parts_in(picture: np.ndarray, springs: bool) -> ln.FeatureGraph:
    """Return a picture's graph. A place's features are the nine pixels round it."""
    patches = np.lib.stride_tricks.sliding_window_view(np.pad(picture, 1), (3, 3)).reshape(-1, 9)
    graph = ln.FeatureGraph([picture.size] * len(RESTS))
    for v, part in enumerate(RESTS):
        graph.add_factor([v], patches, weights=part)
        if springs and part != "torso":
            graph.add_spring((0, v), picture.shape, weights=f"spring to {part}")
    return graph


noise, places = zip(*(hidden_figure() for _ in range(150)), strict=True)
parts_found, guesses = {}, {}
for name, springs in ("each part alone", False), ("with springs", True):
    examples = [parts_in(picture, springs) for picture in noise]
    finder = ln.LogLinear().fit(examples[:100], places[:100])
    parts_found[name] = finder.score(examples[100:], places[100:])
    guesses[name] = finder.predict(examples[-1:])[0]
    print(f"{name}: {parts_found[name]:.0%} of the parts are found to the pixel")
print("the head rests at", finder.weights_["spring to head"]["offset"].round(1), "from the torso")

# %%
panels = {
    "the photograph, with noise": photograph,
    "each pixel alone": by_hand(photograph, price=0).map().labels,
    "by hand: the most probable labeling": best.labels,
    "by hand: each pixel's probability of coin": beliefs.variables[..., 1],
    "a simulated training scene": pictures[0],
    "learned: the most probable labeling": learned.labels,
}
figure, axes = plt.subplots(2, 4, figsize=(15, 6.8), layout="constrained")
for ax, (title, image) in zip(axes[:, :3].flat, panels.items(), strict=True):
    ax.imshow(image, cmap="gray", vmin=0, vmax=1)
    ax.set(title=title, xticks=[], yticks=[])
true_rows, true_columns = np.divmod(places[-1], SIDE)
for ax, (title, guess) in zip(axes[:, 3], guesses.items(), strict=True):
    ax.imshow(noise[-1], cmap="gray")
    ax.plot(true_columns, true_rows, "o", color="gold", markersize=13)
    rows, columns = np.divmod(guess, SIDE)
    for v in range(1, len(RESTS)):
        ax.plot(columns[[0, v]], rows[[0, v]], "o-", color="red")
    ax.set(title=f"{title} (gold is the truth)", xticks=[], yticks=[])
figure.savefig(args.figure, dpi=90)
print(f"saved {args.figure}")
