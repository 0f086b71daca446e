# %% [markdown]
# # In a scikit-learn pipeline
#
# **Which grape made this wine, if part of its analysis is lost?**
#
# A label is just an output whose values are classes, and a gap is just an output that is not known
# yet. `NSONClassifier` and `NSONImputer` put those two uses into the shapes that scikit-learn
# expects. The data are 13 measurements of 178 Italian wines (Forina et al.), which come with
# scikit-learn. We remove three in ten of the cells.

# %%
import argparse
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.datasets import load_wine
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import lightnson as ln

parser = argparse.ArgumentParser(description="Classify and impute in a pipeline.")
parser.add_argument("--backend", help="cpu (the default), gpu or numpy")
parser.add_argument("--quick", action="store_true", help="a smaller, rougher run")
parser.add_argument("--figure", default="pipeline.png", help="where to save the picture")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)  # a notebook has its own
settings = {"backend": args.backend, "random_state": 0}

whole, codes = load_wine(return_X_y=True, as_frame=True)
grape = codes.map({0: "Barolo", 1: "Grignolino", 2: "Barbera"})
lost = np.random.default_rng(0).random(whole.shape) < 0.3
X = whole.mask(lost)

# %% [markdown]
# ## Fill the gaps
#
# The imputer learns how the columns go together, from the table with its gaps. Each gap then gets
# its median given the rest of its row. The frame comes back with its index and its known cells.

# %%
imputers = {
    "the median": SimpleImputer(strategy="median"),
    "NSONImputer": ln.NSONImputer(n_members=3 if args.quick else "auto", **settings),
}
filled = {
    name: imputer.set_output(transform="pandas").fit_transform(X)
    for name, imputer in imputers.items()
}
errors = {
    name: ((table - whole).abs() / whole.std()).to_numpy()[lost].mean()
    for name, table in filled.items()
}
for name, error in errors.items():
    print(f"{name:12} is off by {error:.2f} deviations")

# %% [markdown]
# ## Name the grape
#
# A logistic regression cannot take gaps, so an imputer goes before it in a pipeline. It then
# learns from each fold's training rows alone. The classifier takes gaps as they are, and needs no
# scaler. The log loss judges the probabilities, and lower is better.

# %%
models = {
    f"{name}, then a regression": make_pipeline(imputer, StandardScaler(), LogisticRegression())
    for name, imputer in imputers.items()
}
models["NSONClassifier"] = ln.NSONClassifier(**settings)
folds = StratifiedKFold(3, shuffle=True, random_state=0)
scores = pd.DataFrame(index=[*models], columns=["accuracy", "log loss"], dtype=float)
for name, model in models.items():
    found = cross_validate(model, X, grape, cv=folds, scoring=["accuracy", "neg_log_loss"])
    scores.loc[name] = found["test_accuracy"].mean(), -found["test_neg_log_loss"].mean()
print(scores.round(2))

# %% [markdown]
# ## Ask for more than a label
#
# A fitted model prints what it has inferred, and its posterior gives a labelled frame.

# %%
classifier = models["NSONClassifier"].fit(X[::2], grape[::2].rename("grape"))
print(classifier)
print(classifier.posterior(X[1::2]).summary().iloc[::20].round(2))

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
column = "flavanoids"
gaps = X[column].isna()
for name, table in filled.items():
    left.plot(whole[column][gaps], table[column][gaps], "o", label=name, alpha=0.7)
left.axline((2, 2), slope=1, color="black", linewidth=0.8)
left.set(title=f"the lost values of {column}", xlabel="true", ylabel="filled in")
left.legend()
bars = right.barh(scores.index, scores["log loss"], color=["C0", "C1", "C2"])
right.bar_label(bars, fmt="{:.2f}", label_type="center", color="white")
right.set(title="log loss on held-out wines")
right.invert_yaxis()
figure.savefig(args.figure, dpi=90)
print(f"saved {args.figure}")
