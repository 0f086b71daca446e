"""Draw how a fit went, and whether its intervals keep their promise."""

from typing import TYPE_CHECKING, Any

import numpy as np

from lightnson._base import checks
from lightnson._base.checks import Seed
from lightnson._crf.crf import CRF
from lightnson._crf.loglinear import LogLinear
from lightnson._estimators.nson import NSON
from lightnson._posterior.posterior import Posterior
from lightnson.backends.arrays import Array

from ._axes import literal, single
from ._observed import levels, read_observed, unrounded

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEVELS = np.linspace(0, 1, 51)
_MOST_NAMED = 8  # curves in a legend
_BAND = "lightnson band"  # the id of the grey band, by which a later call finds it
_MOST_MEMBERS = 3  # the members that get a colour; the others are grey
_EARLY_PART = 20  # the first of so many parts of a curve does not count for the y limits
_KOLMOGOROV = 1.358  # over √n: the farthest that a calibrated curve strays, 19 times in 20


def _coverage(needed: Array) -> Array:
    """Return the share that each of `_LEVELS` covers, given the level that each value needs."""
    return np.mean(needed[~np.isnan(needed)] <= _LEVELS[:, None], axis=1)


def _backdrop(ax: "Axes", n: int) -> None:
    """Draw the diagonal, and the band that holds a calibrated curve of n values."""
    margin = _KOLMOGOROV / np.sqrt(n)
    ax.fill_between(_LEVELS, _LEVELS - margin, _LEVELS + margin, color="0.92", gid=_BAND)
    ax.plot([0, 1], [0, 1], color="0.5", linewidth=1)
    ax.text(0.04, 0.96, "too wide", va="top", color="0.4")
    ax.text(0.96, 0.04, "too narrow", ha="right", color="0.4")
    ax.set(xlim=(0, 1), ylim=(0, 1), aspect="equal")
    ax.set(xlabel="level of the interval", ylabel="share of the values inside it")


def calibration(
    posterior: Posterior,
    y: Any,
    *,
    joint: bool = False,
    ax: "Axes | None" = None,
    label: str | None = None,
    random_state: Seed = 0,
) -> "Axes":
    """Draw how often each output's `interval(level)` holds y, against that level.

    Use rows that were not trained on. Above the diagonal the intervals are too wide, and below it
    too narrow. A calibrated curve stays in the grey band 19 times in 20; the band is that of the
    output with the fewest values. Outputs that are NaN or given do not count. Rounded values are
    first spread at random over their step, as in training, or the curves would be staircases.
    A value with a probability of its own gets a random level within that. For a category, the
    likeliest classes stand in for an interval.

    Args:
        posterior: Of n rows; or of one, for all the rows of y.
        y: The outputs, (n, D).
        joint: Whether to add the densest regions of all outputs at once, by `credible_level`.
        ax: Where to draw. Pass it to a second call to compare two models.
        label: This posterior's name in the legend.
        random_state: A seed or a NumPy generator.
    """
    checks.instance("posterior", posterior, Posterior)
    joint = checks.choice("joint", joint, (False, True))
    rng = checks.generator(random_state)
    values = unrounded(posterior, read_observed(posterior, y), rng)
    if len(posterior) == 1:
        posterior = posterior[np.zeros(len(values), int)]
    values[posterior._given.T] = np.nan
    present = ~np.isnan(values)
    counts = present.sum(axis=0)
    if not counts.any():
        raise ValueError("y has no values of outputs that are not given")
    ax = single(ax, (4.8, 4.8))
    if not any(artist.get_gid() == _BAND for artist in ax.collections):
        _backdrop(ax, counts[counts > 0].min())

    def curve(needed: Array, name: str, **style: Any) -> Any:
        name = literal(f"{label}: {name}" if label else name)
        return ax.plot(_LEVELS, _coverage(needed), label=name, **style)[0]

    # The narrowest central interval that holds y has the level |2 · F(y) - 1|.
    needed = np.abs(2 * levels(posterior, values, rng) - 1)
    counted = np.flatnonzero(counts)
    if len(counted) <= _MOST_NAMED:
        for j in counted:
            curve(needed[:, j], posterior.output_names[j])
    else:
        color = curve(needed, "mean of the outputs", linewidth=2).get_color()
        for j in counted:
            ax.plot(_LEVELS, _coverage(needed[:, j]), color=color, alpha=0.25, linewidth=0.8)
    if joint:
        rows = present.any(axis=1)
        labelled = posterior._kinds.to_labels(values[rows])
        curve(posterior[rows].credible_level(labelled), "all at once", linestyle="--")
    ax.legend(loc="lower right", bbox_to_anchor=(1, 0.08), fontsize="small")
    return ax


def _limit_y(ax: "Axes", scores: list[float]) -> None:
    """Show all but the lowest of these scores, with room below them for the curves' rise."""
    finite = np.unique(np.compress(np.isfinite(scores), scores))
    if len(finite) > 1:
        low, high = np.quantile(finite, [0.02, 1])
        ax.set_ylim(low - 0.4 * (high - low), high + 0.05 * (high - low))


def _members(ax: "Axes", model: NSON) -> None:
    """Draw each member's training and held-out log density by epoch."""
    later_scores = []
    legend = []
    for i, (member, scores) in enumerate(zip(model.members_, model.history_, strict=True)):
        train = scores["train"]
        held_out = scores["validation"]
        coloured = i < _MOST_MEMBERS
        color = f"C{i}" if coloured else "0.85"
        zorder = 3 if coloured else 2
        style: dict[str, Any] = {"color": color, "zorder": zorder}
        ax.plot(np.arange(1, len(train) + 1), train, ":", **style)
        (line,) = ax.plot(np.arange(1, len(held_out) + 1), held_out, "-", **style)
        if held_out:
            best = int(np.argmax(np.nan_to_num(held_out, nan=-np.inf)))
            ax.scatter(best + 1, held_out[best], s=25, color=color, zorder=zorder + 0.5)
        if coloured:
            line.set_label(f"member {i}, weight {member['weight']:.2f}")
            legend.append(line)
            # The first epochs lie so low that they would flatten all the rest.
            for curve in train, held_out:
                later_scores.extend(curve[len(curve) // _EARLY_PART :])
    _limit_y(ax, later_scores)
    ax.set(xlabel="epoch", ylabel="mean log density")
    key = "dotted: training"
    if any(scores["validation"] for scores in model.history_):
        key += "     solid: held out     dot: the best epoch"
    ax.set_title(key, fontsize="small")
    ax.legend(handles=legend, fontsize="small")


def history(model: NSON | CRF | LogLinear, *, ax: "Axes | None" = None) -> "Axes":
    """Draw a fit's progress: each member's log density by epoch, or the objective of labelings.

    The three heaviest members are in colour. Each keeps the weights of its best held-out epoch;
    a jump shows where it stalled, and went back to them to finish at a falling rate.
    They may hold out different rows, so compare their curves' shapes rather than their heights.
    """
    checks.instance("model", model, NSON, CRF, LogLinear)
    model._fitted()
    ax = single(ax)
    if isinstance(model, NSON):
        _members(ax, model)
    else:
        ax.plot(range(1, len(model.history_) + 1), model.history_)
        ax.set(xlabel="iteration or epoch", ylabel="objective (lower is better)")
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    return ax
