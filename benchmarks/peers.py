"""Fit one peer on one task, on one core, and print its figures as a line of JSON.

`accuracy.py` and `race.py` run this in the peers' own environment (`requirements.txt`).
"""

import argparse
import copy
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zuko
from ngboost import NGBRegressor
from ngboost.distns import MultivariateNormal
from tasks import SAMPLING, Task, load_task, mean_rows

BATCH = 128
PATIENCE_EPOCHS, PATIENCE_STEPS = 20, 1_000  # a fit stops when both pass without a gain
MEAN_DRAWS = 64


def make_flow(name: str, outputs: int, inputs: int) -> Any:
    """Return an untrained zuko model."""
    hidden = (256, 256) if outputs >= 100 else (128, 128)
    if name == "spline":
        return zuko.flows.NSF(outputs, inputs, transforms=3, hidden_features=hidden)
    if name == "autoregressive":
        return zuko.flows.MAF(outputs, inputs, transforms=5, hidden_features=hidden)
    components = 3 if outputs >= 20 else 8
    return zuko.mixtures.GMM(outputs, inputs, components=components, hidden_features=hidden)


def fit_zuko(name: str, task: Task, held: int, budget: float) -> dict[str, Any]:
    """Train with AdamW, averaged weights and early stopping on the first `held` rows."""
    x, y, x_test, y_test = (torch.tensor(part, dtype=torch.float32) for part in task)
    start = time.process_time()
    flow = make_flow(name, y.shape[1], x.shape[1])
    average, best = copy.deepcopy(flow), copy.deepcopy(flow)
    optimizer = torch.optim.AdamW(flow.parameters(), lr=1e-3, fused=True)
    best_score, step, best_step, stale = -np.inf, 0, 0, 0
    curve = []
    while (stale < PATIENCE_EPOCHS or step - best_step < PATIENCE_STEPS) and (
        time.process_time() - start < budget
    ):
        for rows in (held + torch.randperm(len(y) - held)).split(BATCH):
            optimizer.zero_grad()
            (-flow(x[rows]).log_prob(y[rows]).mean()).backward()
            torch.nn.utils.clip_grad_norm_(flow.parameters(), 5.0)
            optimizer.step()
            step += 1
            with torch.no_grad():
                for mean, value in zip(average.parameters(), flow.parameters(), strict=True):
                    mean.lerp_(value, max(0.01, 9 / (10 + step)))
        with torch.no_grad():
            score = average(x[:held]).log_prob(y[:held]).mean().item()
        stale += 1
        if score > best_score:
            best_score, best_step, stale = score, step, 0
            best.load_state_dict(average.state_dict())
            curve.append(time.process_time() - start)
    seconds = time.process_time() - start
    with torch.no_grad():
        log_prob = best(x_test).log_prob(y_test).mean().item()
        rows = mean_rows(task)
        draws = [best(part).sample((MEAN_DRAWS,)) for part in x_test[:rows].split(10)]
    samples = torch.cat(draws, dim=1).double().numpy()
    # The mean of a few draws adds its own variance to the squared error: take that out.
    errors = (samples.mean(0) - task.y_test[:rows]) ** 2 - samples.var(0, ddof=1) / MEAN_DRAWS
    return {
        "log_prob": log_prob,
        "rmse": float(np.sqrt(errors.mean())),
        "seconds": seconds,
        "seconds_to_best": curve[-1] if curve else seconds,
        "cut_off": seconds >= budget,
    }


def time_sampling(task: Task) -> dict[str, Any]:
    """Return the autoregressive flow's draws a second. Training does not change them."""
    flow, rates = make_flow("autoregressive", task.y.shape[1], task.x.shape[1]), []
    for rows, draws in ((1, 1), *SAMPLING):  # the first warms up
        x, start = torch.tensor(task.x_test[:rows], dtype=torch.float32), time.perf_counter()
        with torch.no_grad():
            flow(x).sample((draws,))
        rates.append(rows * draws / (time.perf_counter() - start))
    return {"rates": rates[1:]}


def fit_ngboost(task: Task, held: int, seed: int) -> dict[str, Any]:
    """Boost a multivariate normal, with early stopping on the first `held` rows."""
    start = time.process_time()
    trees = 1_000
    model = NGBRegressor(
        Dist=MultivariateNormal(task.y.shape[1]),
        n_estimators=trees,
        learning_rate=0.05,
        minibatch_frac=min(1.0, 20_000 / len(task.y)),
        verbose=False,
        random_state=seed,
    )
    x, y = task.x, task.y
    model.fit(x[held:], y[held:], X_val=x[:held], Y_val=y[:held], early_stopping_rounds=20)
    seconds = time.process_time() - start
    fitted = model.pred_dist(task.x_test, max_iter=model.best_val_loss_itr + 1)
    errors = (fitted.mean() - task.y_test)[: mean_rows(task)]
    return {
        "log_prob": float(fitted.logpdf(task.y_test).mean()),
        "rmse": float(np.sqrt(np.mean(errors**2))),
        "seconds": seconds,
        "cut_off": len(model.base_models) == trees,
    }


def main() -> None:
    """Standardise, fit, and report in the task's own units."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("task")
    models = ["spline", "autoregressive", "mixture", "ngboost"]
    parser.add_argument("model", choices=[*models, "sampling"])
    parser.add_argument("seed", type=int)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)

    x, y, x_test, y_test = load_task(args.task, args.data)
    order = np.random.default_rng(args.seed).permutation(len(y))
    x_mean, x_std = x.mean(0), np.where(x.std(0) > 0, x.std(0), 1)
    y_mean, y_std = y.mean(0), y.std(0)
    task = Task(
        (x[order] - x_mean) / x_std,
        (y[order] - y_mean) / y_std,
        (x_test - x_mean) / x_std,
        (y_test - y_mean) / y_std,
    )
    held = len(y) // 10
    if args.model == "sampling":
        print(json.dumps(time_sampling(task)))
        return
    if args.model == "ngboost":
        result = fit_ngboost(task, held, args.seed)
    else:
        result = fit_zuko(args.model, task, held, budget=240 if y.size >= 500_000 else 90)
    result["log_prob"] -= float(np.log(y_std).sum())
    print(json.dumps({"task": args.task, "model": args.model, "seed": args.seed, **result}))


if __name__ == "__main__":
    main()
