# %% [markdown]
# # A skeleton as a graph
#
# **If I know where a hand is, where is the rest of the arm?**
#
# When you know how your outputs hang together, you can say so with a `Graph`. A body is the
# classic case: each joint is a node of two coordinates, and each bone is an edge. The poses come
# from the stick figure simulator below.

# %%
import argparse
import sys

import matplotlib.pyplot as plt
import numpy as np

import lightnson as ln

parser = argparse.ArgumentParser(description="Fit p(pose | height and lean).")
parser.add_argument("--backend", help="cpu (the default), gpu or numpy")
parser.add_argument("--quick", action="store_true", help="a smaller, rougher run")
parser.add_argument("--figure", default="skeleton.png", help="where to save the picture")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)  # a notebook has its own
ROWS, EPOCHS = (2_000, 15) if args.quick else (6_000, 50)

# %% [markdown]
# ## The figure
#
# The inputs are a person's height and how far they lean. The outputs are 11 joints, so 22
# coordinates in metres. Each bone turns at random against the bone before it, within its limits,
# and every joint is measured with an error of 1.5 cm.

# %%
# joint: its parent, the bone's share of the height, and its least and greatest turn in degrees
BONES = {
    "neck": ("hip", 0.30, -3, 3),
    "head": ("neck", 0.12, -20, 20),
    "left elbow": ("neck", 0.21, 30, 160),
    "left hand": ("left elbow", 0.19, -110, 20),
    "right elbow": ("neck", 0.21, -160, -30),
    "right hand": ("right elbow", 0.19, -20, 110),
    "left knee": ("hip", 0.26, 145, 175),
    "left foot": ("left knee", 0.26, 0, 30),
    "right knee": ("hip", 0.26, -175, -145),
    "right foot": ("right knee", 0.26, -30, 0),
}
JOINTS = ["hip", *BONES]
rng = np.random.default_rng(0)


def people(n: int) -> tuple[np.ndarray, np.ndarray]:
    """Return heights and leans (n, 2), and poses (n, 22)."""
    height, lean = rng.uniform(1.5, 2.0, n), rng.uniform(-20, 20, n)
    place, direction = {"hip": 0.5j * height}, {"hip": 90 + lean}  # a place is x + iy
    for joint, (parent, share, least, most) in BONES.items():
        direction[joint] = direction[parent] + rng.uniform(least, most, n)
        place[joint] = place[parent] + share * height * np.exp(1j * np.radians(direction[joint]))
    pose = np.column_stack([part for z in place.values() for part in (z.real, z.imag)])
    return np.column_stack([height, lean]), rng.normal(pose, 0.015)


(X, y), (X_test, y_test) = people(ROWS), people(200)

# %% [markdown]
# ## The graph
#
# `nodes` groups the columns, and `edges` run from parent to child. The model is then
# p(hip) · p(neck | hip) · p(elbow | neck) · p(hand | elbow) and so on, all given the inputs.
#
# An elbow lies on an arc round the neck. Its two coordinates share one node, so that each kernel
# can be a short, tilted piece of that arc. For comparison we fit the same nodes with no edges.

# %%
nodes = {joint: [2 * i, 2 * i + 1] for i, joint in enumerate(JOINTS)}
bones = [(parent, joint) for joint, (parent, *_) in BONES.items()]
skeleton = ln.Graph(bones, nodes=nodes)

common = {"n_kernels": 16, "kernel": "gaussian", "n_members": 1, "max_epochs": EPOCHS}
common |= {"backend": args.backend, "random_state": 0}
loose = ln.NSON(graph=ln.Graph(nodes=nodes), **common).fit(X, y)
model = ln.NSON(graph=skeleton, **common).fit(X, y)
scores = [m.score(X_test, y_test) for m in (loose, model)]
print(f"held-out log density: {scores[0]:.1f} with no edges, {scores[1]:.1f} with the bones")

# %% [markdown]
# ## Evidence runs against the arrows
#
# The arrow points from the elbow to the hand, but Bayes' rule works both ways: given the hand,
# only those elbows remain that could have reached it. The model was never trained for this
# question. `condition` answers it with weighted particles, so the answer is approximate, and
# `effective_sample_size` says how many plain samples it is worth.

# %%
hand, elbow = nodes["right hand"], nodes["right elbow"]
before = model.posterior(X_test)
after = before.condition({j: y_test[:, j] for j in hand})
errors = [
    100 * np.linalg.norm(p.marginal(elbow).mean() - y_test[:, elbow], axis=1).mean()
    for p in (before, after)
]
print(f"the mean elbow is off by {errors[0]:.0f} cm, and by {errors[1]:.0f} cm given the hand")
print("effective sample sizes of the first rows:", after[:4].effective_sample_size.round())

# %% [markdown]
# ## Fix a hand, and watch the arm follow
#
# Here is one upright person of 1.75 m. The star is the hand that we fix. The other arm stays as
# free as it was, because this hand says nothing about it.

# %%
person = model.posterior([[1.75, 0.0]])
stars = {"nothing fixed": None, "hand up": (0.25, 2.0), "hand low": (0.55, 1.1)}

figure = plt.figure(figsize=(13, 4.4), layout="constrained")
first, *panels = figure.subplots(1, 4, width_ratios=[4, 3, 3, 3])
ln.plot.graph(skeleton, ax=first).set_title("the graph")
for panel, (title, star) in zip(panels, stars.items(), strict=True):
    p = person if star is None else person.condition(dict(zip(hand, star, strict=True)))
    poses = p.sample(40, random_state=0)[:, 0]
    for parent, joint in bones:
        ends = np.stack([poses[:, nodes[parent]], poses[:, nodes[joint]]])
        color = "C3" if joint in ("right elbow", "right hand") else "C0"
        panel.plot(ends[..., 0], ends[..., 1], color=color, alpha=0.25)
    if star is not None:
        panel.plot(*star, "k*", markersize=16)
    panel.set(title=title, aspect="equal", xlim=(-0.9, 0.9), ylim=(-0.1, 2.2), xlabel="metres")
figure.savefig(args.figure, dpi=90)
print(f"saved {args.figure}")
