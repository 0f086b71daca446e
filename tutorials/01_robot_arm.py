# %% [markdown]
# # From one Gaussian to a kernel mixture
#
# **Which joint angles put a robot's hand on a given point?**
#
# An arm of two links can reach most points in two ways, with its elbow bent left or right. A model
# that predicts one answer, or one Gaussian, settles between the two, where the arm misses. A
# mixture keeps both. The data comes from the simulator below.

# %%
import argparse
import sys

import matplotlib.pyplot as plt
import numpy as np

import lightnson as ln

parser = argparse.ArgumentParser(description="Fit p(joint angles | hand).")
parser.add_argument("--backend", help="cpu (the default), gpu or numpy")
parser.add_argument("--quick", action="store_true", help="a smaller, rougher run")
parser.add_argument("--figure", default="arm.png", help="where to save the picture")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)  # a notebook has its own
ROWS, EPOCHS = (3_000, 30) if args.quick else (10_000, 150)

# %% [markdown]
# ## The arm
#
# Going from angles to the hand is plain geometry. So we move the arm at random, note where the
# hand is, give or take a centimetre, and learn the way back: `X` is the hand, and `y` the angles.
#
# The joints are limited, as real ones are, so their angles are plain numbers. For a joint that
# turns all the way round, you would declare an `"angle"` in `output_kinds`.

# %%
LENGTHS = np.array([1.0, 0.8])  # metres
LIMITS = [(0, 180), (-150, 150)]  # degrees of the shoulder and the elbow


def joints(angles: np.ndarray) -> np.ndarray:
    """Return the shoulder, elbow and hand, (..., 3, 2), for angles (..., 2)."""
    directions = np.radians(np.cumsum(angles, axis=-1))
    links = LENGTHS[:, None] * np.stack([np.cos(directions), np.sin(directions)], axis=-1)
    return np.cumsum(np.insert(links, 0, 0, axis=-2), axis=-2)


rng = np.random.default_rng(0)
angles = np.column_stack([rng.uniform(*limit, ROWS + 500) for limit in LIMITS])
hands = rng.normal(joints(angles)[:, -1], 0.01)
X, y, X_test, y_test = hands[:ROWS], angles[:ROWS], hands[ROWS:], angles[ROWS:]

# %% [markdown]
# ## One kernel, then several
#
# Both models have one node that holds both angles, and they differ only in the number of kernels.
# With one, p(y | x) is a bell with a single peak. With more, the network can give each solution
# its own kernels, and take their weight away wherever a joint's limit rules that solution out.

# %%
common = {"graph": "joint", "kernel": "gaussian", "output_transform": None}
common |= {"n_members": 1, "max_epochs": EPOCHS, "backend": args.backend, "random_state": 0}
models = {
    "one Gaussian": ln.NSON(n_kernels=1, **common).fit(X, y),
    "kernel mixture": ln.NSON(n_kernels=8, **common).fit(X, y),
}
scores = {name: model.score(X_test, y_test) for name, model in models.items()}
for name, score in scores.items():
    print(f"{name:15} held-out log density {score:6.2f}")

# %% [markdown]
# ## Which angles would you send to the motors?
#
# A posterior offers several single answers. The *mean* has the least squared error in the angles,
# the *mode* is the most probable pose, and a *sample* is any pose that could have been. We judge
# each by how far the hand lands from its target.
#
# Even the mixture's mean misses widely. It is the right mean; a mean is simply the wrong thing to
# ask for.

# %%
misses = {}
for name, model in models.items():
    p = model.posterior(X_test[:200])
    answers = {"mean": p.mean(), "mode": p.mode(), "sample": p.sample(1, random_state=0)[0]}
    for kind, answer in answers.items():
        distances = np.linalg.norm(joints(answer)[:, -1] - X_test[:200], axis=1)
        misses[name, kind] = 100 * distances.mean()
        print(f"{name:15} its {kind:6} misses by {misses[name, kind]:5.1f} cm on average")

# %% [markdown]
# ## One target
#
# Each thin arm is a sample. The right panel shows the same thing among the angles: two small
# islands, and a Gaussian that spends most of its mass on the sea between them.

# %%
target = np.array([[0.0, 1.2]])
figure, (*panels, space) = plt.subplots(1, 3, figsize=(12, 4.2), layout="constrained")
for panel, color, (name, model) in zip(panels, ["C1", "C0"], models.items(), strict=True):
    p = model.posterior(target)
    samples = p.sample(500, random_state=0)[:, 0]
    arms = panel.plot(*joints(samples[:40]).T, color=color, alpha=0.3)
    arms[0].set_label("samples")
    panel.plot(*joints(p.mean()[0]).T, "o--", color="black", label="mean")
    panel.plot(*target.T, "*", color="C3", markersize=18, label="target")
    panel.set(title=name, aspect="equal", xlim=(-1.2, 1.2), ylim=(-0.3, 2), xlabel="metres")
    panel.legend(loc="upper left")
    space.scatter(*samples.T, s=8, color=color, alpha=0.5, label=name)
space.set(xlim=LIMITS[0], ylim=LIMITS[1], xlabel="shoulder, degrees", ylabel="elbow, degrees")
space.set_title("the samples' angles")
space.legend()
figure.savefig(args.figure, dpi=90)
print(f"saved {args.figure}")
