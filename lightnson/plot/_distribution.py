"""Draw one row's posterior from its samples."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _checks
from .._checks import Seed
from .._posterior.posterior import Posterior
from ..backends.families import Array
from ._axes import literal, pyplot, several

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_MARGINALS, _MOST_PAIRED = 36, 10  # outputs; more panels could not be read
_MOST_DOTS = 2_000
_BINS = 60
_TAIL = 0.002  # the share beyond each end of a panel, so that heavy tails do not flatten it


class _Output(NamedTuple):
    """What is shown of one output."""

    name: str
    draws: Array
    observed: float  # or NaN
    given: bool

    @property
    def span(self) -> tuple[float, float]:
        """The range of all but the tails."""
        low, high = np.quantile(self.draws, [_TAIL, 1 - _TAIL])
        return low, high


def _read(
    posterior: Posterior, y: Any, color: str | None, most: int, n: int, random_state: Seed
) -> list[_Output]:
    _checks.instance("posterior", posterior, Posterior)
    if len(posterior) != 1:
        raise ValueError(f"this plot shows one row, not {len(posterior)}; choose it: posterior[0]")
    if len(names := posterior.output_names) > most:
        raise ValueError(
            f"this plot shows up to {most} outputs, not {len(names)}; "
            "choose some: posterior.marginal([0, 1, 2])"
        )
    if not (color is None or pyplot().matplotlib.colors.is_color_like(color)):
        raise ValueError(f"color must be one of matplotlib's colours, got {color!r}")
    observed = np.full(len(names), np.nan) if y is None else posterior._read_rows(y, "y")[0]
    draws = posterior.sample(_checks.integer("n_samples", n, 2), random_state=random_state)[:, 0]
    columns = zip(map(literal, names), draws.T, observed, posterior._given[:, 0], strict=True)
    return [_Output(*column) for column in columns]


def _density(ax: "Axes", output: _Output, color: str, label: str | None) -> None:
    """Draw a histogram whose height is the density, or a line for an output that is given."""
    low, high = output.span
    if output.given or low == high:
        ax.axvline(low, color=color, linewidth=3, label=label)
    else:
        counts, edges = np.histogram(output.draws, _BINS, (low, high))
        density = counts / len(output.draws) / np.diff(edges)
        ax.stairs(density, edges, fill=True, color=color, alpha=0.55, label=label)
    if not np.isnan(output.observed):
        first = "observed" not in ax.get_legend_handles_labels()[1]
        ax.axvline(output.observed, color="black", linestyle="--", label="observed" * first or None)
    ax.set_yticks([])
    ax.spines[["left", "top", "right"]].set_visible(False)


def _next_color(ax: "Axes", color: str | None) -> str:
    """Return the user's colour, or else one that tells this posterior from those already drawn."""
    drawn = len(ax.patches) + sum(line.get_linestyle() == "-" for line in ax.lines)
    return f"C{drawn}" if color is None else color


def marginals(
    posterior: Posterior,
    y: Any = None,
    *,
    axes: Any = None,
    color: str | None = None,
    label: str | None = None,
    n_samples: int = 20_000,
    random_state: Seed = 0,
) -> NDArray[Any]:
    """Draw each output's density for one row, as a histogram of samples. Return the D axes.

    Pass them to a second call to compare two posteriors. A given output is a thick line.

    Args:
        posterior: One row, such as ``p[0]``, of up to 36 outputs.
        y: That row's observed outputs, to mark.
        axes: D axes to draw on.
        color: None takes the next one.
        label: This posterior's name in the legend.
        n_samples: How many to draw. The outermost 0.2% at each end are not shown.
        random_state: A seed or a NumPy generator.
    """
    outputs = _read(posterior, y, color, _MOST_MARGINALS, n_samples, random_state)
    rows = -(-len(outputs) // (4 if len(outputs) <= 16 else 6))
    axes = several(axes, len(outputs), -(-len(outputs) // rows), (3, 2.3))
    color = _next_color(axes[0], color)
    for ax, output in zip(axes, outputs, strict=True):
        _density(ax, output, color, label)
        ax.set_xlabel(output.name)
    if axes[0].get_legend_handles_labels()[0]:
        axes[0].legend(fontsize="small")
    return axes


def pairs(
    posterior: Posterior,
    y: Any = None,
    *,
    axes: Any = None,
    color: str | None = None,
    label: str | None = None,
    n_samples: int = 20_000,
    random_state: Seed = 0,
) -> NDArray[Any]:
    """Draw one row's marginals, and below them the samples of each pair. Return (D, D) axes.

    The arguments are those of `marginals`, for up to 10 outputs. A pair shows 2,000 samples.
    """
    outputs = _read(posterior, y, color, _MOST_PAIRED, n_samples, random_state)
    d = len(outputs)
    side = float(np.clip(7 / d, 1.4, 3))
    axes = several(axes, d * d, d, (side, side)).reshape(d, d)
    color = _next_color(axes[0, 0], color)
    draws = np.array([output.draws[:_MOST_DOTS] for output in outputs])
    low, high = np.transpose([output.span for output in outputs])[..., None]
    shown = (low <= draws) & (draws <= high)
    for (i, j), ax in np.ndenumerate(axes):
        if j > i:
            ax.set_axis_off()
            continue
        if i == j:
            _density(ax, outputs[i], color, label)
        else:
            ax.scatter(*draws[[j, i]][:, shown[i] & shown[j]], s=4, color=color, alpha=0.3, lw=0)
            ax.plot(outputs[j].observed, outputs[i].observed, "k+", markersize=11, mew=2)
            ax.sharex(axes[j, j])
            if j > 0:
                ax.sharey(axes[i, 0])
            ax.set_ylabel(outputs[i].name if j == 0 else "")
        ax.set_xlabel(outputs[j].name if i == d - 1 else "")
        ax.tick_params(labelbottom=i == d - 1, labelleft=j == 0)
    handles, labels = axes[0, 0].get_legend_handles_labels()
    if handles:
        axes[0, -1].legend(handles, labels, loc="upper right").set_in_layout(False)
    return axes
