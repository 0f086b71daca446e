# %% [markdown]
# # A posterior for a simulator
#
# **Given the counts of an outbreak, how contagious was it, and how much did the measures help?**
#
# A simulator goes from parameters to data, and science wants the way back. If we draw parameters
# from a prior and simulate, then p(parameters | data) in that table *is* the Bayesian posterior.
# So we fit it, and need no likelihood. This simulator is simple enough to have one, which lets us
# check the answer against the truth.

# %%
import argparse
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import special, stats

import lightnson as ln

parser = argparse.ArgumentParser(description="Fit p(parameters | an outbreak's counts).")
parser.add_argument("--backend", help="cpu (the default), gpu or numpy")
parser.add_argument("--quick", action="store_true", help="a smaller, rougher run")
parser.add_argument("--figure", default="outbreak.png", help="where to save the picture")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)  # a notebook has its own
SIMULATIONS, MEMBERS = (6_000, 1) if args.quick else (20_000, "auto")

# %% [markdown]
# ## The simulator
#
# Three of a school's 300 pupils are ill. Each week, every ill pupil would infect `R` others if
# nobody were immune, and then recovers. After three weeks the school takes measures, which `cut`
# a share of all contacts. This is a Reed-Frost model, and we observe seven weeks of new cases.

# %%
PUPILS, FIRST_CASES, WEEKS, FREE_WEEKS = 300, 3, 7, 3
PRIOR = {"R": (1.0, 4.0), "cut": (0.0, 0.9)}  # uniform between these
rng = np.random.default_rng(0)


def risk(parameters: pd.DataFrame, week: int, ill: np.ndarray) -> np.ndarray:
    """Return the chance that a pupil who has not had the illness catches it this week."""
    contacts = parameters["R"] * (1 if week < FREE_WEEKS else 1 - parameters["cut"])
    return 1 - np.exp(-contacts.to_numpy() * ill / PUPILS)


def simulate(n: int) -> tuple[np.ndarray, pd.DataFrame]:
    """Return the weekly cases (n, WEEKS) of n outbreaks, and their parameters from the prior."""
    parameters = pd.DataFrame({name: rng.uniform(*ends, n) for name, ends in PRIOR.items()})
    cases = np.empty((n, WEEKS), int)
    ill = FIRST_CASES
    healthy = PUPILS - FIRST_CASES
    for week in range(WEEKS):
        ill = cases[:, week] = rng.binomial(healthy, risk(parameters, week, ill))
        healthy = healthy - ill
    return cases, parameters


# %% [markdown]
# ## Fit
#
# The data are the inputs, and the parameters the outputs. The prior's limits become `bounds`, so
# that the posterior is zero outside them. One fit serves every outbreak that we may ever observe.

# %%
model = ln.NSON(bounds=PRIOR, n_members=MEMBERS, backend=args.backend, random_state=0)
model.fit(*simulate(SIMULATIONS))

outbreaks = {
    "a large outbreak": [8, 19, 41, 38, 27, 15, 8],
    "a small one": [4, 5, 8, 6, 3, 2, 0],
}
posterior = model.posterior(list(outbreaks.values()))
for name, lower, upper in zip(outbreaks, *posterior.interval(0.9), strict=True):
    print(f"{name}: R is {lower[0]:.1f} to {upper[0]:.1f}, cut {lower[1]:.0%} to {upper[1]:.0%}")

# %% [markdown]
# ## Check it against the truth
#
# Each week's count is binomial, so the likelihood is a product of seven terms. With a uniform prior
# and only two parameters, we get the true posterior by normalising that on a grid.
#
# The *overlap* is the probability that the two distributions have in common. It is 1 only if they
# are the same.

# %%
CELLS = 60
middles = (np.arange(CELLS) + 0.5) / CELLS
R, cut = np.meshgrid(*(low + (high - low) * middles for low, high in PRIOR.values()))
grid = pd.DataFrame({"R": R.ravel(), "cut": cut.ravel()})


def log_likelihood(cases: list[int]) -> np.ndarray:
    """Return log p(cases | parameters) at each point of the grid."""
    ill = [FIRST_CASES, *cases]
    healthy = PUPILS - np.cumsum(ill)
    terms = [stats.binom.logpmf(cases[w], healthy[w], risk(grid, w, ill[w])) for w in range(WEEKS)]
    return np.sum(terms, axis=0)


true, learned, overlaps = {}, {}, {}
for p, (name, cases) in zip(posterior, outbreaks.items(), strict=True):
    true[name] = special.softmax(log_likelihood(cases))
    learned[name] = special.softmax(p.log_prob(grid))
    overlaps[name] = np.minimum(true[name], learned[name]).sum()
    print(f"{name}: the overlap with the true posterior is {overlaps[name]:.2f}")

# %% [markdown]
# ## A check that needs no truth
#
# Your own simulator will have no likelihood. But you can always simulate fresh outbreaks, and count
# how often the intervals hold the parameters that made them. The prior itself would pass that test,
# so also see that the intervals are narrower than the prior's.
#
# Neither check says whether the simulator resembles the world. `posterior.extrapolated` marks an
# observation that is unlike all the simulated ones, which is a sign that it does not.

# %%
fresh = simulate(500)
report = model.evaluate(*fresh, level=0.9)
for name, (low, high) in PRIOR.items():
    narrowing = report["width"][name] / (0.9 * (high - low))
    print(
        f"{name}: {report['coverage'][name]:.0%} covered, at {narrowing:.0%} of the prior's width"
    )


# %%
def densest(mass: np.ndarray) -> np.ndarray:
    """Return, for each cell of the grid, the mass of the cells that are at least as dense."""
    order = np.argsort(-mass)
    return np.cumsum(mass[order])[np.argsort(order)].reshape(R.shape)


figure, (*panels, right) = plt.subplots(1, 3, figsize=(13, 4.4), layout="constrained")
for panel, name in zip(panels, outbreaks, strict=True):
    panel.contourf(R, cut, densest(learned[name]), [0, 0.5, 0.9], colors=["C0", "#b5d3ec"])
    panel.contour(R, cut, densest(true[name]), [0.5, 0.9], colors="black", linestyles="--")
    panel.fill([], [], color="C0", label="learned: 50% and 90%")
    panel.plot([], "k--", label="the true posterior")
    panel.set(title=f"{name}: {outbreaks[name]}", xlabel="R", ylabel="cut")
panels[0].legend(loc="upper left")
ln.plot.calibration(model.posterior(fresh[0]), fresh[1], ax=right)
figure.savefig(args.figure, dpi=90)
print(f"saved {args.figure}")
