# %% [markdown]
# # Backends and threads
#
# **Where should my model run?**
#
# One argument chooses: `backend="cpu"` is compiled with Numba, `"gpu"` runs CUDA kernels through
# CuPy, and `"numpy"` is the slow, plain reference. We check that they give the same answers, and
# then measure them, since that depends on your machine. The data is simulated.

# %%
import argparse
import sys
import time
from collections.abc import Callable
from functools import partial

import matplotlib.pyplot as plt
import numpy as np

import lightnson as ln

parser = argparse.ArgumentParser(description="Compare the backends on this machine.")
parser.add_argument("--backend", help="the one to compare with numpy; by default, all that work")
parser.add_argument("--quick", action="store_true", help="a smaller, rougher run")
parser.add_argument("--figure", default="backends.png", help="where to save the picture")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)  # a notebook has its own
ROWS = 1_000 if args.quick else 6_000

rng = np.random.default_rng(0)
X = rng.normal(size=(ROWS, 8))
y = np.cumsum(np.sin(X @ rng.normal(size=(8, 24))) + 0.3 * rng.normal(size=(ROWS, 24)), axis=1)

# %% [markdown]
# ## Which backends work here?
#
# The GPU needs an NVIDIA card, and `pip install ".[cuda13]"` or `".[cuda12]"`. A backend that
# cannot be used raises an error with the remedy; it never falls back to another. In a terminal,
# `python -m lightnson` gives the same report, and `python -m lightnson --backend gpu` checks every
# operation on your card.
#
# These tiny fits also compile the kernels, which must not be counted in a timing.

# %%
settings = {"graph": "chain", "n_kernels": 16, "n_members": 1, "max_epochs": 4, "random_state": 0}
settings |= {"validation_fraction": 0, "verbose": False}  # so that every fit does the same work

backends = []
for name in dict.fromkeys(["numpy", args.backend] if args.backend else ["numpy", "cpu", "gpu"]):
    try:
        ln.NSON(backend=name, **settings).fit(X[:50], y[:50]).posterior(X[:2]).sample(2)
    except (ImportError, RuntimeError) as error:
        if name == args.backend:
            raise
        print(f"{name}: not usable here, since {error}")
    else:
        print(f"{name}: usable")
        backends.append(name)

# %% [markdown]
# ## A model belongs to no backend
#
# `set_params` moves a fitted model with no refit, and so does `ln.load(path, backend=...)`. You
# can train on a GPU and predict on a laptop. The answers differ only by float32's rounding.
# To switch a whole program without editing it, set the environment variable `LIGHTNSON_BACKEND`.

# %%
model = ln.NSON(backend=backends[-1], **settings).fit(X, y)
answers = [model.set_params(backend=name).log_prob(X[:500], y[:500]) for name in backends]
disagreement = np.ptp(answers, axis=0).max()
print(f"the backends' log densities differ by at most {disagreement:.0e}")

# %% [markdown]
# ## Measure
#
# `n_threads` is every core by default. Lower it to leave room for other work, or when something
# else runs several fits at once. On a GPU it limits how many members train at once.
#
# We time three jobs, and keep the faster of two runs. Close other programs first.


# %%
def seconds(job: Callable[[], object]) -> float:
    """Return the shorter time of two runs."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return min(times)


times, fitted = {}, {}
for name in backends:
    for n_threads in [1, None] if name == "cpu" else [1]:
        model = ln.NSON(backend=name, n_threads=n_threads, **settings)
        label = name if name == "gpu" else f"{name}, {'one thread' if n_threads else 'all cores'}"
        times[label] = {
            "fit": seconds(partial(model.fit, X, y)),
            "log_prob": seconds(partial(model.log_prob, X, y)),
            "sample": seconds(partial(model.posterior(X[:200]).sample, 200)),
        }
        fitted[name, n_threads] = model
        print(f"{label:18}", ", ".join(f"{job} {t:.2f} s" for job, t in times[label].items()))

# %% [markdown]
# Threads change the time, and nothing else: with the same seed, the fit is the same to the last
# bit. A GPU rounds differently, so its fit is only statistically the same.

# %%
on_cpu = [model.log_prob(X, y) for (name, _), model in fitted.items() if name == "cpu"]
if on_cpu:
    print("the same bits on any number of threads:", np.array_equal(*on_cpu))

# %% [markdown]
# A GPU is built for ensembles with many rows, outputs and kernels, and for summaries of many rows.
# On a job as small as this one, the CPU may keep up with it. Put your own sizes in, and see.

# %%
figure, panels = plt.subplots(1, 3, figsize=(11, 2.8), sharey=True, layout="constrained")
for panel, job in zip(panels, times["numpy, one thread"], strict=True):
    taken = [row[job] for row in times.values()]
    bars = panel.barh(list(times), taken, color=[f"C{i}" for i in range(len(times))])
    panel.bar_label(bars, ["", *(f"{taken[0] / t:.1f}× as fast" for t in taken[1:])], padding=4)
    panel.set(title=job, xlabel="seconds")
panels[0].invert_yaxis()
figure.savefig(args.figure, dpi=90)
print(f"saved {args.figure}")
