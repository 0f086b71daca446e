# %% [markdown]
# # Your own table
#
# **Given what a nurse can measure, what will a patient's blood tests say?**
#
# This is the whole routine on a DataFrame: fit, ask for intervals, check that they can be trusted,
# ask "what if", and save. The table is the diabetes study of Efron, Hastie, Johnstone and
# Tibshirani (2004), which ships in scikit-learn. It has 442 patients, so expect wide answers.

# %%
import argparse
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes

import lightnson as ln

parser = argparse.ArgumentParser(description="Fit p(blood tests | age, sex, weight, pressure).")
parser.add_argument("--backend", help="cpu (the default), gpu or numpy")
parser.add_argument("--quick", action="store_true", help="a smaller, rougher run")
parser.add_argument("--figure", default="table.png", help="where to save the picture")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)  # a notebook has its own

# %% [markdown]
# ## The table
#
# To use your own, replace this cell, and put your columns into the "what if" below. Columns stay in
# their own units, and inputs may be categories, text or dates. Set some rows aside first, since a
# model cannot be judged on the rows that it has learned.
#
# Real tables have gaps, so we also erase one in seven of the training rows' test results. Leave
# such gaps as NaN: `fit` learns from the rest of the row, with no filling in.

# %%
names = {"s1": "cholesterol", "s2": "ldl", "s3": "hdl", "s6": "glucose", "bp": "pressure"}
table = load_diabetes(as_frame=True, scaled=False).frame.rename(columns=names)
table["sex"] = table["sex"].astype("category")
inputs, outputs = ["age", "sex", "bmi", "pressure"], ["cholesterol", "ldl", "hdl", "glucose"]

test = table.sample(130, random_state=0)
train = table.drop(test.index)
gaps = np.random.default_rng(0).random((len(train), len(outputs))) < 1 / 7
X, y = train[inputs], train[outputs].mask(gaps)
print(pd.concat([X, y], axis=1).head())

# %% [markdown]
# ## Fit
#
# The defaults train an ensemble: several small models, its *members*, which are weighed on rows
# that `fit` holds out itself.
#
# Afterwards, print the model to see how the columns were read. It has noticed which outputs were
# rounded, and to what step, so that it does not mistake ties for sharp peaks. Tutorial 5 has
# outputs that are labels, counts or censored times.
#
# From here on, columns are matched by name, so we can hand over the whole test frame.

# %%
model = ln.NSON(n_members=2 if args.quick else "auto", backend=args.backend, random_state=0)
model.fit(X, y)
print(model)

# %% [markdown]
# ## Intervals, and whether to believe them
#
# `posterior` holds a distribution for each row, and every question is put to that. Answers are
# arrays with a column for each output, and `summary` gives a frame with the rows' own index.
#
# A 90% interval promises to hold the truth for nine patients in ten, and `evaluate` counts whether
# it does. With 130 patients, chance alone moves that coverage by up to five points or so. The CRPS
# judges each output's whole distribution, in its own units, and lower is better. If coverage falls
# short on your table, `conformalize` corrects it, as docs/judging.md shows.

# %%
p = model.posterior(test)
print(p.marginal("ldl").summary([0.05, 0.95]).join(test["ldl"]).head().round())

report = model.evaluate(test, test, level=0.9)
print(pd.DataFrame({key: report[key] for key in ("coverage", "width", "rmse", "crps")}).round(2))
print(f"held-out log density: {report['log_prob']:.2f}")

# %% [markdown]
# ## What if?
#
# The outputs depend on each other, so a cheap test tells us about a dear one. `condition` takes
# whatever is known, and returns a new posterior. `expect` turns any event into a probability.
#
# This is observing, not intervening. It describes the patients who *have* such a cholesterol, and
# does not say what a drug that lowered it would do.

# %%
patient = p[0]
informed = patient.condition({"cholesterol": 250})
risks = [q.marginal("ldl").expect(lambda ldl: ldl > 160).item() for q in (patient, informed)]
print(f"P(ldl > 160) is {risks[0]:.0%}, and {risks[1]:.0%} if the cholesterol is 250")

# Known values may differ by row. Here each patient's own cholesterol and HDL predict their LDL.
tested = p.condition(test[["cholesterol", "hdl"]])
errors = [np.abs(q.marginal("ldl").mean()[:, 0] - test["ldl"]).mean() for q in (p, tested)]
print(f"the mean LDL is off by {errors[0]:.1f} without those two tests, {errors[1]:.1f} with them")

# %% [markdown]
# ## Save
#
# One file holds the model and all that it knows about the columns. Nothing in it is pickled.

# %%
with tempfile.TemporaryDirectory() as folder:
    model.save(Path(folder) / "blood.npz")
    loaded = ln.load(Path(folder) / "blood.npz", backend=args.backend)
print(f"the loaded model scores {loaded.score(test, test):.2f}")

# %% [markdown]
# ## The picture
#
# On the left is the first patient, before and after the cholesterol is known. The calibration
# curves show the coverage at every level, and should stay within the grey band. The history shows
# how soon so small a table is learned by heart: training scores rise while held-out ones fall.
# That does no harm, since each member then goes back to its best held-out epoch, which is the
# jump, and finishes from there with smaller steps.

# %%
figure = plt.figure(figsize=(13, 7.5), layout="constrained")
left, right = figure.subfigures(1, 2, width_ratios=[8, 5])
corner = left.subplots(len(outputs), len(outputs))
ln.plot.pairs(patient, axes=corner, label="from age, sex, BMI and pressure")
ln.plot.pairs(informed, axes=corner, label="if the cholesterol is 250")
above, below = right.subplots(2, 1, height_ratios=[4, 3])
ln.plot.calibration(p, test, ax=above)
ln.plot.history(model, ax=below)
figure.savefig(args.figure, dpi=90)
print(f"saved {args.figure}")
