# %% [markdown]
# # A joint forecast
#
# **How much should each shop stock for next week?**
#
# Seven intervals that each hold their day do not hold the week, and the stock for a week is not the
# sum of seven days' stocks. Both need the days' joint distribution. We go from a long table of
# sales to a tested forecast, and from that to a decision. The shops are simulated.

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
DAYS, MEMBERS = (120, 1) if args.quick else (400, "auto")

# %% [markdown]
# ## The table
#
# It has a row for each shop and day. A shop's level wanders. It sells more at weekends, and on the
# days of an offer, which are planned in advance. So next week's rows are in the table too, with
# their offers and with no sales yet.

# %%
SHOPS, HORIZON = 200, 7
rng = np.random.default_rng(0)
days = pd.date_range("2025-01-01", periods=DAYS + HORIZON)


def shop(name: str) -> pd.DataFrame:
    """Return one shop's rows."""
    offer = rng.random(len(days)) < 0.1
    level = rng.uniform(100, 300) * np.exp(rng.normal(0, 0.02, len(days)).cumsum())
    sales = rng.poisson(level * (1 + 0.2 * (days.day_of_week > 4) + 0.3 * offer))
    return pd.DataFrame({"shop": name, "day": days, "offer": offer, "sales": sales})


truth = pd.concat([shop(f"shop {i}") for i in range(SHOPS)], ignore_index=True)
is_ahead = truth["day"] >= days[-HORIZON]
table = truth.assign(sales=truth["sales"].mask(is_ahead))
print(table.iloc[DAYS - 2 : DAYS + 2])

# %% [markdown]
# ## Fit, and test on the past
#
# One model learns from all the shops, whatever their sizes. It finds the season and the length of
# history by itself. `backtest` hides the last weeks, fits again, and forecasts them.

# %%
model = ln.Forecaster(HORIZON, n_members=MEMBERS, backend=args.backend, random_state=0)
model.fit(table, target="sales", time="day", id="shop", covariates=["offer"])
print(f"it reads {model.history_} days, and the season is {model.season_}")

report = model.backtest(table, n_windows=2)
print("90% intervals held", ", ".join(f"{share:.0%}" for share in report["coverage"].values()))

p = model.forecast(table)
print(p.to_long_frame().head(HORIZON))

# %% [markdown]
# ## A day is not a week
#
# A plain interval holds its own day nine times in ten, but far more than one week in ten has some
# day outside. `joint=True` widens them until the whole path is inside.

# %%
happened = truth.loc[is_ahead, "sales"].to_numpy().reshape(SHOPS, HORIZON)
bands = {"daily intervals": p.interval(0.9), "joint band": p.interval(0.9, joint=True)}
shares = {
    name: ((lower <= happened) & (happened <= upper)).all(axis=1).mean()
    for name, (lower, upper) in bands.items()
}
for name, share in shares.items():
    print(f"{name:16} hold {share:.0%} of the weeks")

# %% [markdown]
# ## Decide
#
# A shop wants enough for nine weeks in ten. That is a quantile of the week's total, so we add up
# whole sampled paths. Adding up each day's own quantile would stock for seven busy days in a row.

# %%
totals = p.sample(2_000, random_state=0).sum(axis=-1)
stock = np.quantile(totals, 0.9, axis=0)
by_days = p.quantile(0.9).sum(axis=-1)
enough = happened.sum(axis=-1) <= stock
print(f"the stock is enough in {enough.mean():.0%} of the shops")
print(f"stocking by days would take {(by_days - stock).mean():.0f} more units in each")

# %% [markdown]
# Once the first day is over, the forecast takes that in with no refit. A strong first day hints at
# a higher level, and so at a stronger week.

# %%
strong = p[0].condition({"sales[t+1]": p[0].quantile(0.99)[0, 0]})
later = strong.sample(2_000, random_state=0).sum(axis=-1)
print(f"the first shop's week: {totals[:, 0].mean():.0f}, or after a strong day {later.mean():.0f}")

# %%
figure, (left, right) = plt.subplots(
    1, 2, figsize=(13, 4.2), width_ratios=[2, 1], layout="constrained"
)
ln.plot.fan(p, 0, ax=left)
left.plot(days[-HORIZON:], happened[0], "o", color="C3", label="what happened")
left.legend(loc="upper left")
right.hist(totals[:, 0], bins=40, color="C0", alpha=0.6)
right.axvline(stock[0], color="black", label="the stock")
right.axvline(by_days[0], color="C7", linestyle="--", label="the days' quantiles, added")
right.axvline(happened[0].sum(), color="C3", label="what happened")
right.set(title="the week's total", xlabel="sales", yticks=[])
right.legend(loc="upper left")
figure.savefig(args.figure, dpi=90)
print(f"saved {args.figure}")
