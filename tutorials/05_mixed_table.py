# %% [markdown]
# # A mixed table
#
# **What do the gaps in a clinic's records hide, and what may a new patient expect?**
#
# Real tables mix labels, counts, exact zeros and times that have not yet ended. We fit one model
# to all the columns of such a table. It then fills the gaps, makes up new rows, and answers
# "what if". The clinic is simulated, so that we can check each answer against the truth.

# %%
import argparse
import sys
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import lightnson as ln

parser = argparse.ArgumentParser(description="Fit all the columns of a clinic's records.")
parser.add_argument("--backend", help="cpu (the default), gpu or numpy")
parser.add_argument("--quick", action="store_true", help="a smaller, rougher run")
parser.add_argument("--figure", default="clinic.png", help="where to save the picture")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)  # a notebook has its own
ROWS, MEMBERS = (2_000, 1) if args.quick else (4_000, "auto")

# %% [markdown]
# ## The records
#
# Each patient has a stage of disease, a blood marker, a number of visits, a hospital bill that is
# often exactly zero, and the months until a relapse.

# %%
rng = np.random.default_rng(0)


def patients(n: int) -> pd.DataFrame:
    """Return the whole truth about n patients."""
    stage = rng.choice(3, n, p=[0.5, 0.3, 0.2])
    severity = stage + rng.normal(0, 0.4, n)  # which nobody measures
    in_hospital = rng.random(n) < 0.15 + 0.3 * stage
    columns = {
        "stage": np.array(["early", "middle", "late"])[stage],
        "marker": rng.normal(20 + 10 * severity, 2),
        "visits": rng.poisson(np.exp(0.3 + 0.8 * severity)),
        "bill": in_hospital * rng.lognormal(7 + 0.5 * severity, 0.4),
        "months": 40 * np.exp(-0.7 * severity) * rng.weibull(2, n),
    }
    return pd.DataFrame(columns)


truth = patients(ROWS)

# %% [markdown]
# The clinic knows less than that. A tenth of the cells were never filled in. And it has followed
# each patient for between half a year and four years, so many have not relapsed *yet*. Their times
# are *censored*: all that we know is that they are longer than the time on record.

# %%
gaps = rng.random(truth.shape) < [0.1, 0.1, 0.1, 0.1, 0]
followed = rng.uniform(6, 48, ROWS)
relapsed = truth["months"] <= followed
records = truth.mask(gaps).assign(months=np.minimum(truth["months"], followed))
print(records.head().round(1))
print(f"{1 - relapsed.mean():.0%} of the times are censored")

# %% [markdown]
# ## Fit
#
# There are no inputs, so X is None and every column is an output. `fit` finds which are labels,
# which are counts, and which have exact zeros. What it finds is only a belief, which a later value
# may overrule. That a time cannot be negative is certain, so we declare it.
#
# `Between` takes two tables, with the least and the most that each cell can be. They are equal,
# except that a censored time has no upper end.

# %%
known = ln.Between(records, records.assign(months=records["months"].where(relapsed, np.inf)))
model = ln.NSON(
    bounds={"months": (0, None)},
    n_members=MEMBERS,
    backend=args.backend,
    random_state=0,
)
model.fit(None, known)
print(model)

# %% [markdown]
# ## Fill the gaps
#
# `impute` fills each gap from the rest of its row, with the median or the likeliest label. For a
# statistical analysis use `draw=True` with `n_draws`, so that the doubt about each cell carries on.

# %%
filled = model.impute(None, known[:500])
first, hidden = truth[:500], records[:500].isna()
stages_right = (filled["stage"] == first["stage"])[hidden["stage"]].mean()
print(f"{stages_right:.0%} of the missing stages are right")

guesses = {"impute": filled["marker"], "the column's median": records["marker"].median()}
errors = {}
for name, guess in guesses.items():
    errors[name] = (guess - first["marker"])[hidden["marker"]].abs().mean()
    print(f"with {name}, a missing marker is off by {errors[name]:.1f}")

# %% [markdown]
# ## Make up new rows
#
# Samples are arrays of numbers, and `to_frame` gives them back their labels. Counts are whole, and
# zeros are exact. The rows resemble the records, but that is no guarantee of privacy.
#
# Some of the times will lie beyond the four years of follow-up, where the model can only guess. It
# warns of that, and since we now know, we turn the warning off.

# %%
warnings.filterwarnings("ignore", ".*beyond the longest follow-up")
anyone = model.posterior()
synthetic = anyone.to_frame(anyone.sample(ROWS, random_state=0))
print(synthetic.head().round(1))
zeros = [(table["bill"] == 0).mean() for table in (synthetic, truth)]
print(f"{zeros[0]:.0%} of the synthetic bills are zero, and {zeros[1]:.0%} of the true ones")

# %% [markdown]
# ## What if?
#
# `condition` takes labels, numbers and ranges. Suppose that a patient has made three visits. Which
# stage is it? And what if two years then pass without a relapse? That good news should make an
# early stage likelier. We check both by picking such patients out of a million simulated ones.

# %%
patient = anyone.condition({"visits": 3})
survivor = patient.condition({"months": ln.Between(24, np.inf)})

crowd = patients(1_000_000)
alike = crowd[crowd["visits"] == 3]
chances = {
    "3 visits": patient.probabilities("stage")[0],
    "truth": alike["stage"].value_counts(normalize=True),
    "and no relapse": survivor.probabilities("stage")[0],
    "truth then": alike.loc[alike["months"] > 24, "stage"].value_counts(normalize=True),
}
chances = pd.DataFrame(chances, index=model.output_classes_["stage"])
print(chances.round(2))

# %% [markdown]
# A survival curve is the chance that the time exceeds t, which is one less its CDF. Had we taken
# the times on record for relapses, we would have got the dotted curves in the picture, which fall
# far too soon. Beyond four years nobody was followed, and there the model can only guess.

# %%
months = np.arange(0, 49, 3)
curves, true_curves = {}, {}
for stage in "early", "middle", "late":
    time = anyone.condition({"stage": stage}).marginal("months")
    curves[stage] = 1 - time.marginal_cdf({"months": months}).ravel()
    true_times = crowd.loc[crowd["stage"] == stage, "months"]
    true_curves[stage] = np.array([(true_times > t).mean() for t in months])

# %%
figure, (left, middle, right) = plt.subplots(1, 3, figsize=(14, 4.2), layout="constrained")
middle.sharex(left)
middle.sharey(left)
for color, stage in zip(["C0", "C1", "C3"], curves, strict=True):
    for panel, table in (left, records), (middle, synthetic):
        rows = table[table["stage"] == stage].dropna()
        panel.scatter(rows["marker"], rows["bill"], s=6, color=color, alpha=0.4)
    on_record = records.loc[records["stage"] == stage, "months"]
    right.plot(months, curves[stage], color=color, label=stage)
    right.plot(months, true_curves[stage], "o", color=color, markersize=4)
    right.plot(months, [(on_record > t).mean() for t in months], ":", color=color)
right.plot([], "ko", markersize=4, label="the truth")
right.plot([], "k:", label="ignoring the censoring")
left.set(title="the records", xlabel="marker", ylabel="bill")
middle.set(title="synthetic rows", xlabel="marker")
right.set(title="the chance of no relapse, by stage", xlabel="months")
right.legend(loc="upper left", bbox_to_anchor=(1, 1))
figure.savefig(args.figure, dpi=90)
print(f"saved {args.figure}")
