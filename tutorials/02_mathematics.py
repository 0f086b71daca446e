# %% [markdown]
# # The mathematics by hand
#
# **What does a node compute, and where does its gradient come from?**
#
# Every node of a model is one kernel mixture over a parent and a child, which is then conditioned
# on the parent. We write that out in a few lines of NumPy, differentiate it, and check each step
# against `KernelMixture` and against finite differences. Then we train a model with that gradient.
# Equation numbers are those of the supplement to Lehrmann and Sigal (2017).

# %%
import argparse
import sys

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

import lightnson as ln

parser = argparse.ArgumentParser(description="Condition and differentiate a kernel mixture.")
parser.add_argument("--backend", help="cpu (the default), gpu or numpy")
parser.add_argument("--figure", default="mathematics.png", help="where to save the picture")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)  # a notebook has its own

# %% [markdown]
# ## The joint density
#
# Kernel k has a weight $w_k$, a centre $\mu_k$ and a bandwidth matrix $B_k$. It turns two
# independent standard normal numbers $u$ into the point $y = \mu_k + B_k u$. Undoing that gives
#
# $$u_k = B_k^{-1}(y - \mu_k), \qquad \eta_k = \frac{\kappa(u_k)}{|\det B_k|}, \qquad
# p(y) = \frac{\sum_k w_k \eta_k}{\sum_k w_k},$$
#
# where $\kappa$ is the standard normal density. The function below does this in any dimension.

# %%
w = np.array([0.5, 0.3, 0.2])
mu = np.array([[-1.0, -1.0], [1.0, 1.5], [1.2, -1.5]])
B = np.array([[[0.8, 0], [0.5, 0.4]], [[0.7, 0], [-0.4, 0.3]], [[0.5, 0], [0.0, 0.5]]])
y = np.array([0.4, 1.0])  # the parent's value, and the child's


def kernels(mu: np.ndarray, B: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each kernel's u (N, d) and density η (N,) at one point."""
    u = np.linalg.solve(B, (y - mu)[..., None])[..., 0]
    return u, stats.norm.pdf(u).prod(axis=1) / np.abs(np.linalg.det(B))


def log_density(w: np.ndarray, mu: np.ndarray, B: np.ndarray, y: np.ndarray) -> float:
    """Return log p(y)."""
    return np.log(w @ kernels(mu, B, y)[1] / w.sum())


joint = ln.KernelMixture(w, mu, B, backend=args.backend)
print(f"log p(y) by hand {log_density(w, mu, B, y):.10f}, by the library {joint.log_prob(y):.10f}")

# %% [markdown]
# ## Conditioning (Eq. 22-25)
#
# Each $B_k$ is lower-triangular, so the parent depends on the first of the two numbers alone:
#
# $$y_0 = \mu_{k0} + B_{k00} u_0, \qquad y_1 = \mu_{k1} + B_{k10} u_0 + B_{k11} u_1.$$
#
# The parent's own density is therefore the mixture of the upper left corners. And once $y_0$ is
# known, so is each kernel's $u_0$. What remains is another mixture, in which
#
# - the weights are $w_k$ times how well kernel k explains the parent,
# - the centres have moved to $\mu_{k1} + B_{k10} u_0$, and
# - the bandwidths are $B_{k11}$.
#
# The paper has $B_{k10} = 0$, so there only the weights move. That is `bandwidth_form="block"`.

# %%
u_parent, fit = kernels(mu[:, :1], B[:, :1, :1], y[:1])
weights = w * fit / (w @ fit)
centres = mu[:, 1] + B[:, 1, 0] * u_parent[:, 0]

child = joint.condition([0], y[:1])
np.testing.assert_allclose(child.weights, weights)
np.testing.assert_allclose(child.centers[:, 0], centres)
print(f"given the parent, the weights go from {w} to {weights.round(3)}")

# %% [markdown]
# ## The gradient (Eq. 26-33)
#
# Let $r_k = w_k \eta_k / \sum_j w_j \eta_j$ be kernel k's share of the point. The derivative of
# the log of a sum is then $\sum_k r_k \, \partial \log(w_k \eta_k)$, and
# $\log \eta_k = -u_k^\top u_k / 2 - \log |\det B_k|$ up to a constant. With
# $\partial u = -B^{-1}(\partial \mu + \partial B \, u)$ and
# $\partial \log |\det B| = \mathrm{tr}(B^{-1} \partial B)$, this gives
#
# $$\frac{\partial \log p}{\partial \mu_k} = r_k B_k^{-\top} u_k, \qquad
# \frac{\partial \log p}{\partial B_k} = r_k B_k^{-\top} (u_k u_k^\top - I), \qquad
# \frac{\partial \log p}{\partial w_k} = \frac{r_k}{w_k} - \frac{1}{\sum_j w_j}.$$
#
# So, in its own units and by its share, each kernel is drawn towards the point. It widens if the
# point lies more than one bandwidth away.


# %%
def gradient(w: np.ndarray, mu: np.ndarray, B: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    """Return the gradient of log p(y) with respect to w, μ and B."""
    u, eta = kernels(mu, B, y)
    r = w * eta / (w @ eta)
    pull = r[:, None, None] * np.linalg.inv(B).mT
    stretch = u[:, :, None] * u[:, None, :] - np.eye(len(y))
    return [r / w - 1 / w.sum(), (pull @ u[..., None])[..., 0], pull @ stretch]


# %% [markdown]
# A node is trained on log p(child | parent), which is the joint log density less the parent's.
# Its gradient is the difference of two such gradients. In a model, the network predicts the
# kernels from x, and backpropagation carries this gradient on to the network's weights.

# %%
d_w, d_mu, d_B = gradient(w, mu, B, y)
less_w, less_mu, less_B = gradient(w, mu[:, :1], B[:, :1, :1], y[:1])
d_w -= less_w
d_mu[:, :1] -= less_mu
d_B[:, :1, :1] -= less_B

library = joint.log_prob_grad(y, given=[0])
for ours, theirs in zip([d_w, d_mu, d_B], library, strict=True):
    np.testing.assert_allclose(ours, theirs, atol=1e-12)
print("the gradient by hand equals the library's")

# %% [markdown]
# ## The check
#
# Two derivations can share a mistake, so we ask a witness that knows no calculus. It nudges one
# parameter up and down by h, and takes the slope of the conditional log density. Nudging
# $B_{k01}$ spoils the triangle, but that changes the parent's variance only by $h^2$, so the
# corners still give the right slope.
#
# If the gradient is right, the disagreement falls as $h^2$, until rounding errors take over. If
# it is wrong, the disagreement stays. To see that, we also test the gradient of the joint density,
# which is what you get by forgetting the parent's term.


# %%
def conditional(parameters: np.ndarray) -> float:
    """Return log p(child | parent) for w, μ and B in one flat array."""
    w, mu, B = np.split(parameters, [3, 9])
    mu, B = mu.reshape(3, 2), B.reshape(3, 2, 2)
    return log_density(w, mu, B, y) - log_density(w, mu[:, :1], B[:, :1, :1], y[:1])


def flat(parts: list[np.ndarray]) -> np.ndarray:
    """Join arrays into one."""
    return np.concatenate([part.ravel() for part in parts])


def differences(theta: np.ndarray, h: float) -> list[float]:
    """Return the slope along each parameter."""
    nudges = h * np.eye(len(theta))
    return [(conditional(theta + e) - conditional(theta - e)) / (2 * h) for e in nudges]


steps = np.logspace(-11, -2, 19)
slopes = np.array([differences(flat([w, mu, B]), h) for h in steps])
errors = np.abs(slopes - flat(library)).max(axis=1)
errors_if_wrong = np.abs(slopes - flat(gradient(w, mu, B, y))).max(axis=1)
print(f"finite differences agree to {errors.min():.0e}, at h = {steps[errors.argmin()]:.0e}")

# %% [markdown]
# ## A model from three pieces
#
# `Head` is a graph of such nodes, and `value_and_grad` is the gradient above, for all of them. A
# network emits their parameters θ for each x. The gradient goes back through it, and an optimizer
# takes a step. That is all that training is.
#
# Our data come from the three kernels, moved along the child's axis by 2 sin x.

# %%
rng = np.random.default_rng(0)
X = rng.uniform(-3, 3, (5000, 1))
unmoved = joint.sample(len(X), random_state=rng)
Y = unmoved + 2 * np.sin(X) * [0, 1]

head = ln.Head(Y[:4000], graph="chain", n_kernels=6, backend=args.backend)
net = ln.nn.MLP(1, (64, 64), head.n_parameters, backend=args.backend, random_state=0)
optimizer = ln.nn.AdamW(net.weights, learning_rate=3e-3, backend=args.backend)
start = float(head.log_prob(net(X[4000:])[0], Y[4000:]).mean())

for step, rows in enumerate(rng.integers(4000, size=(1000, 128))):
    theta, backward = net(X[rows])
    _, by_theta = head.value_and_grad(theta, Y[rows])
    optimizer.learning_rate = 3e-3 * (1 - step / 1000)
    optimizer.step(backward(-by_theta / len(rows)))  # the loss is minus the mean log density

theta, _ = net(X[4000:])
learned = float(head.log_prob(theta, Y[4000:]).mean())
truth = joint.log_prob(unmoved[4000:]).mean()
print(f"held-out log density: {start:.2f} at first, {learned:.2f} now, {truth:.2f} in truth")
drawn = head.posterior(theta).sample(1, random_state=0)[0]

# %%
figure, ((left, middle), (right, last)) = plt.subplots(2, 2, figsize=(9, 8), layout="constrained")
line = np.linspace(-3.2, 3.2, 161)
grid = np.stack(np.meshgrid(line, line), axis=-1)
left.contourf(line, line, np.exp(joint.log_prob(grid)), 20, cmap="Blues")
left.axvline(y[0], color="black", linestyle="--")
for k, centre in enumerate(mu):
    left.plot(*centre, "o", color=f"C{k + 1}")
    part = weights[k] * stats.norm.pdf(line, centres[k], B[k, 1, 1])
    middle.fill_between(line, part, color=f"C{k + 1}", alpha=0.6, label=f"kernel {k}, by hand")
left.set(title="The joint density, cut at the parent's value", xlabel="parent", ylabel="child")
middle.plot(line, np.exp(child.log_prob(line[:, None])), "k--", label="the library")
middle.set(title="p(child | parent) is a mixture again", xlabel="child", ylabel="density")
middle.legend(loc="upper left")
right.loglog(steps, errors, "o-", label="joint less parent: right")
right.loglog(steps, errors_if_wrong, "x-", label="joint alone: wrong")
right.set(title="The gradient against finite differences", xlabel="step h", ylabel="largest error")
right.legend(loc="upper left", bbox_to_anchor=(0, 0.85))
last.plot(X[4000:], Y[4000:, 1], "k.", markersize=3, label="held-out rows")
last.plot(X[4000:], drawn[:, 1], ".", markersize=3, label="the model's draws")
last.set(title="A head, a network and an optimizer", xlabel="x", ylabel="child")
last.legend(loc="upper left")
figure.savefig(args.figure, dpi=90)
print(f"saved {args.figure}")
