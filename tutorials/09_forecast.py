# %% [markdown]
# # A joint forecast
#
# **What band will hold all of a shop's sales next week, nine times in ten?**
#
# Seven intervals that each hold their day do not hold the week, and the week's total is not the sum
# of seven separate forecasts. Both need the days' joint distribution. We fit that, and then give
# the band a guarantee that stands even when the model is wrong. The shops are simulated.

# %%
import argparse
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import lightnson as ln

parser = argparse.ArgumentParser(description="Forecast a week of sales.")
parser.add_argument("--backend", help="cpu (the default), gpu or numpy")
parser.add_argument("--quick", action="store_true", help="a smaller, rougher run")
parser.add_argument("--figure", default="forecast.png", help="where to save the picture")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)  # a notebook has its own
DAYS, WEEKS, MEMBERS = (500, 400, 1) if args.quick else (1_000, 1_500, "auto")

# %% [markdown]
# ## The shops
#
# A shop's level wanders from day to day. It sells more at weekends, and on the days of an offer,
# which are planned in advance.
#
# `windows` cuts a series into rows. X has the last 21 days and the plans for the next 7, and y has
# the sales of those 7 days.

# %%
SHOPS, HISTORY, HORIZON = 8, 21, 7
rng = np.random.default_rng(0)


def shop(n_days: int, unrest: float = 1.0) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the windows of one new shop. `unrest` multiplies all its chance variation."""
    day = rng.integers(7) + np.arange(n_days)
    plans = pd.DataFrame({"weekend": day % 7 > 4, "offer": rng.random(n_days) < 0.1})
    level = rng.uniform(150, 250) + rng.normal(0, 1.5 * unrest, n_days).cumsum()
    sales = rng.normal(level + 15 * plans["weekend"] + 25 * plans["offer"], 2 * unrest)
    return ln.windows(pd.Series(sales, name="sales"), HISTORY, HORIZON, covariates=plans)


def shops(n: int, n_days: int, unrest: float = 1.0) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the windows of n new shops, one shop after another."""
    X, y = zip(*(shop(n_days, unrest) for _ in range(n)), strict=True)
    return pd.concat(X, ignore_index=True), pd.concat(y, ignore_index=True)


X, y = shops(SHOPS, DAYS)
print(y.head(3).round().to_string())

# %% [markdown]
# ## Fit
#
# Neighbouring windows share most of their days, so rows held out at random would flatter the model.
# `groups` holds out whole shops. With a single series, set `validation_split="last"` instead.
#
# The `Grid` says which inputs are steps in time. `fit` notices by itself that the level drifts, and
# reads each window relative to its mean, so a shop of any size is nothing new.

# %%
history = ln.Grid((HISTORY,), columns=range(HISTORY))
model = ln.NSON(input_grid=history, n_members=MEMBERS, backend=args.backend, random_state=0)
model.fit(X, y, groups=np.repeat(range(SHOPS), len(X) // SHOPS))
print("the history is read as:", model.input_kinds_["sales[t]"])

# %% [markdown]
# ## A day is not a week
#
# We test on one week from each of many new shops. A plain interval holds its own day nine times in
# ten, but far more than one week in ten has some day outside. `joint=True` widens them until the
# whole path is inside.

# %%
ONE_WINDOW = HISTORY + HORIZON


def inside(band: tuple[np.ndarray, np.ndarray], sales: pd.DataFrame) -> pd.Series:
    """Return which weeks lie wholly inside a band."""
    lower, upper = band
    return ((lower <= sales) & (sales <= upper)).all(axis=1)


X_test, y_test = shops(WEEKS, ONE_WINDOW)
p = model.posterior(X_test)
held = {
    "daily intervals": inside(p.interval(0.9), y_test),
    "joint band": inside(p.interval(0.9, joint=True), y_test),
}

# %% [markdown]
# For the week's total, add up whole sampled paths. A high Monday means a high Tuesday, so the days'
# errors do not cancel, and the total is less sure than independent days would make it.

# %%
totals = p[0].sample(5_000, random_state=0).sum(axis=-1)
if_independent = np.sqrt(np.sum(p[0].std() ** 2))
print(f"the first shop's week: {totals.mean():.0f} ± {totals.std():.0f}")
print(f"independent days would give ± {if_independent:.0f}")

# %% [markdown]
# ## When the model is wrong
#
# Now times get rough: all chance variation grows by half, and the model does not know. Its band
# is too narrow. `conformalize` measures that on recent weeks whose sales we already have, and
# `conformal=True` corrects it.
#
# The guarantee needs those weeks and the next to be *exchangeable*, like draws from one urn. One
# week from each of many shops is. Overlapping windows of a single series are not: there the
# correction often helps, but it promises nothing. And it is a guarantee on average: in any one
# run, chance moves the count by a point or two.

# %%
model.conformalize(*shops(WEEKS, ONE_WINDOW, unrest=1.5))

X_rough, y_rough = shops(WEEKS, ONE_WINDOW, unrest=1.5)
rough = model.posterior(X_rough)
bands = {
    "conformal band": rough.interval(0.9, joint=True, conformal=True),
    "joint band": rough.interval(0.9, joint=True),
}
held["joint band, rough times"] = inside(bands["joint band"], y_rough)
held["conformal band, rough times"] = inside(bands["conformal band"], y_rough)
shares = {name: weeks.mean() for name, weeks in held.items()}
for name, share in shares.items():
    print(f"{name:28} {share:.0%} of the weeks are inside")

# %%
shown = int(np.argmax(held["conformal band, rough times"] & ~held["joint band, rough times"]))
figure, (left, right) = plt.subplots(
    1, 2, figsize=(13, 4.2), width_ratios=[2, 1], layout="constrained"
)
ahead = np.arange(1, HORIZON + 1)
for color, (name, (lower, upper)) in zip(["#d5e6f4", "#9cc3e4"], bands.items(), strict=True):
    left.fill_between(ahead, lower[shown], upper[shown], color=color, label=name)
weeks = rough[shown].sample(8, random_state=0)[:, 0]
paths = left.plot(ahead, weeks.T, color="C0", linewidth=0.6)
paths[0].set_label("sampled weeks")
left.plot(np.arange(1 - HISTORY, 1), X_rough.iloc[shown, :HISTORY], "k.-", label="sales so far")
left.plot(ahead, y_rough.iloc[shown], "o", color="C3", label="what happened")
left.set(
    title="a rough week that only the conformal band holds",
    xlabel="days from today",
    ylabel="sales",
)
left.legend(loc="upper left", ncols=2)
left.margins(y=0.2)
bars = right.barh(list(shares), list(shares.values()), color=["C7", "C0", "C7", "C0"])
right.bar_label(bars, fmt="{:.0%}", label_type="center", color="white")
right.axvline(0.9, color="black", linestyle="--")
right.set(title="weeks wholly inside a 90% band", xlim=(0, 1))
right.invert_yaxis()
figure.savefig(args.figure, dpi=90)
print(f"saved {args.figure}")
