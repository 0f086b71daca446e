"""Draw how a fit went, and whether its intervals keep their promise."""

from typing import TYPE_CHECKING, Any

import numpy as np

from .. import _checks
from .._crf.estimator import CRF
from .._estimator import NSON
from .._posterior.posterior import Posterior
from ..backends.families import Array
from ._axes import literal, single

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEVELS = np.linspace(0, 1, 51)
_MOST_NAMED = 8  # curves in a legend
_MOST_MEMBERS = 3  # that get a colour
_KOLMOGOROV = 1.358  # over √n: the farthest that a calibrated curve strays, 19 times in 20


def _coverage(needed: Array) -> Array:
    """Return the share that each of `_LEVELS` covers, given the level that each value needs."""
    return np.mean(needed[~np.isnan(needed)] <= _LEVELS[:, None], axis=1)


def calibration(
    posterior: Posterior, y: Any, *, joint: bool = False, ax: "Axes | None" = None
) -> "Axes":
    """Draw how often each output's `interval(level)` holds y, against that level.

    Use rows that were not trained on. Above the diagonal the intervals are too wide, and below it
    too narrow. A calibrated curve stays in the grey band 19 times in 20; the band is that of the
    output with the fewest values. Outputs that are NaN or given do not count.

    Args:
        posterior: Of n rows.
        y: Their outputs, (n, D).
        joint: Whether to add the densest regions of all outputs at once, by `credible_level`.
        ax: Where to draw.
    """
    _checks.instance("posterior", posterior, Posterior)
    joint = _checks.choice("joint", joint, (False, True))
    values = np.where(posterior._given.T, np.nan, posterior._read_rows(y, "y"))
    counts = (present := ~np.isnan(values)).sum(axis=0)
    if not counts.any():
        raise ValueError("y has no values of outputs that are not given")
    ax = single(ax, (4.8, 4.8))
    needed = np.abs(2 * posterior.marginal_cdf(values) - 1)

    margin = _KOLMOGOROV / np.sqrt(counts[counts > 0].min())
    ax.fill_between(_LEVELS, _LEVELS - margin, _LEVELS + margin, color="0.92")
    ax.plot([0, 1], [0, 1], color="0.5", linewidth=1)
    named = np.count_nonzero(counts) <= _MOST_NAMED
    style: dict[str, Any] = {} if named else {"color": "C0", "alpha": 0.25, "linewidth": 0.8}
    curves, names = [], posterior.output_names
    for j in np.flatnonzero(counts):
        curves += ax.plot(_LEVELS, _coverage(needed[:, j]), label=literal(names[j]), **style)
    if not named:
        curves = ax.plot(_LEVELS, _coverage(needed), "C0", linewidth=2, label="mean of the outputs")
    if joint:
        rows = present.any(axis=1)
        levels = posterior[rows].credible_level(values[rows])
        curves += ax.plot(_LEVELS, _coverage(levels), "k--", label="all at once")
    ax.text(0.04, 0.96, "too wide", va="top", color="0.4")
    ax.text(0.96, 0.04, "too narrow", ha="right", color="0.4")
    ax.set(xlim=(0, 1), ylim=(0, 1), aspect="equal")
    ax.set(xlabel="level of the interval", ylabel="share of the values inside it")
    ax.legend(handles=curves, loc="lower right", bbox_to_anchor=(1, 0.08), fontsize="small")
    return ax


def _members(ax: "Axes", model: NSON) -> None:
    settled, legend = [], []
    for i, (member, scores) in enumerate(zip(model.members_, model.history_, strict=True)):
        train, held = scores["train"], scores["validation"]
        color, zorder = (f"C{i}", 3) if i < _MOST_MEMBERS else ("0.85", 2)
        for curve, line in (train, ":"), (held, "-"):
            epochs = np.arange(1, len(curve) + 1)
            drawn = ax.plot(epochs, curve, line, color=color, zorder=zorder)
        if held:
            kept = int(np.argmax(np.nan_to_num(held, nan=-np.inf)))
            ax.scatter(kept + 1, held[kept], s=25, color=color, zorder=zorder + 0.5)
        if i < _MOST_MEMBERS:
            drawn[0].set_label(f"member {i}, weight {member['weight']:.2f}")
            legend += drawn
            settled += [*train[len(train) // 20 :], *held[len(held) // 20 :]]
    # The first epochs lie so low that they would flatten all the rest.
    if len(finite := np.unique(np.compress(np.isfinite(settled), settled))) > 1:
        low, high = np.quantile(finite, [0.02, 1])
        ax.set_ylim(low - 0.4 * (high - low), high + 0.05 * (high - low))
    ax.set(xlabel="epoch", ylabel="mean log density")
    ax.set_title("dotted: training     solid: held out     dot: the best epoch", fontsize="small")
    ax.legend(handles=legend, fontsize="small")


def history(model: NSON | CRF, *, ax: "Axes | None" = None) -> "Axes":
    """Draw a fit's progress: each member's log density by epoch, or a CRF's objective.

    The three heaviest members are in colour. Each keeps the weights of its best held-out epoch;
    a jump shows where it stalled, and went back to them to finish at a falling rate.
    They may hold out different rows, so compare their curves' shapes rather than their heights.
    """
    _checks.instance("model", model, NSON, CRF)
    model._fitted()
    ax = single(ax)
    if isinstance(model, NSON):
        _members(ax, model)
    else:
        ax.plot(range(1, len(model.history_) + 1), model.history_)
        ax.set(xlabel="iteration or epoch", ylabel="objective (lower is better)")
    ax.locator_params(axis="x", integer=True)
    return ax
