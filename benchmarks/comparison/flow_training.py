"""Build one zuko model, and train it within a budget of processor seconds."""

import copy
import math
import time
from typing import Any, NamedTuple

import torch
import zuko

from benchmarks.tasks import Floats, Split

HIDDEN = (128, 128)
# A masked layer needs more units than there are outputs, or few are left for each.
WIDE_HIDDEN = (256, 256)
WIDE_OUTPUTS = 100
SPLINE_TRANSFORMS = 3
AFFINE_TRANSFORMS = 5
# A component's covariance grows with the square of the outputs, so many outputs get fewer.
COMPONENTS = 8
FEW_COMPONENTS = 3
OUTPUTS_FOR_FEW_COMPONENTS = 20

BATCH_ROWS = 128
# Small batches spend most of their time in Python, and would not get through a long table.
LONG_TABLE_ROWS = 100_000
LONG_TABLE_BATCH_ROWS = 512
# On the validation rows of `air`, `pose` and `sarcos`, these beat a third of the rate and a tenth
# of the decay by 0.3 to 4 nats.
PEAK_RATE = 0.008
WEIGHT_DECAY = 0.1
LARGEST_GRADIENT_NORM = 5.0  # so that one outlying row cannot undo the training
# The average of the weights spans about the last tenth of the steps, and at most 100 of them.
AVERAGED_SHARE = 0.1
MOST_AVERAGED_STEPS = 100
# Training stops when both have passed without a gain. An epoch of a small table is a few steps.
PATIENCE_EPOCHS = 20
PATIENCE_STEPS = 1_000


class Trained(NamedTuple):
    """A model with the weights that did best on validation rows, and whether time ran out."""

    flow: Any
    cut_off: bool


def tensor(values: Floats) -> torch.Tensor:
    """Convert to the precision in which the flows work."""
    return torch.tensor(values, dtype=torch.float32)


def make_flow(kind: str, n_outputs: int, n_inputs: int) -> Any:
    """Return an untrained "spline" flow, "affine" flow or Gaussian "mixture"."""
    network = {
        "hidden_features": WIDE_HIDDEN if n_outputs >= WIDE_OUTPUTS else HIDDEN,
        "activation": torch.nn.SiLU,  # zuko's default, ReLU, costs several nats on smooth tasks
    }
    if kind == "spline":
        return zuko.flows.NSF(n_outputs, n_inputs, transforms=SPLINE_TRANSFORMS, **network)
    if kind == "affine":
        return zuko.flows.MAF(n_outputs, n_inputs, transforms=AFFINE_TRANSFORMS, **network)
    components = FEW_COMPONENTS if n_outputs >= OUTPUTS_FOR_FEW_COMPONENTS else COMPONENTS
    return zuko.mixtures.GMM(n_outputs, n_inputs, components=components, **network)


class _Learner:
    """A flow under AdamW, and a running average of its weights."""

    def __init__(self, flow: Any) -> None:
        self.average = copy.deepcopy(flow)
        self.steps = 0
        self._flow = flow
        self._weights = list(flow.parameters())
        self._averaged_weights = list(self.average.parameters())
        self._optimizer = torch.optim.AdamW(self._weights, weight_decay=WEIGHT_DECAY, fused=True)

    def step(self, x: torch.Tensor, y: torch.Tensor, rate: float) -> None:
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.zero_grad()
        loss = -self._flow(x).log_prob(y).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self._weights, LARGEST_GRADIENT_NORM, foreach=True)
        if not norm.isfinite():
            return
        self._optimizer.step()
        self.steps += 1
        span = min(1 + AVERAGED_SHARE * self.steps, MOST_AVERAGED_STEPS)
        with torch.no_grad():
            for average, weight in zip(self._averaged_weights, self._weights, strict=True):
                average.lerp_(weight, 1 / span)


def train(kind: str, rows: Split, budget: float) -> Trained:
    """Train on prepared columns until the validation rows stop gaining, or the budget is spent.

    The rate falls along a cosine to zero at the end of the budget, so that a fit which is cut off
    has settled all the same. The budget counts processor time, which other work cannot take away.
    """
    start = time.process_time()
    x, y, x_validation, y_validation = map(tensor, rows)
    batch_rows = LONG_TABLE_BATCH_ROWS if len(y) >= LONG_TABLE_ROWS else BATCH_ROWS
    patience = max(PATIENCE_STEPS, PATIENCE_EPOCHS * math.ceil(len(y) / batch_rows))
    learner = _Learner(make_flow(kind, y.shape[1], x.shape[1]))
    best = copy.deepcopy(learner.average)
    best_score = -math.inf
    best_step = 0
    spent = 0.0
    while spent < 1:
        for batch in torch.randperm(len(y)).split(batch_rows):
            learner.step(x[batch], y[batch], PEAK_RATE * (1 + math.cos(math.pi * spent)) / 2)
            spent = (time.process_time() - start) / budget
            if spent >= 1:
                break
        with torch.no_grad():
            score = learner.average(x_validation).log_prob(y_validation).mean().item()
        if score > best_score:
            best.load_state_dict(learner.average.state_dict())
            best_score = score
            best_step = learner.steps
        if learner.steps - best_step >= patience:
            return Trained(best, cut_off=False)
    return Trained(best, cut_off=True)
