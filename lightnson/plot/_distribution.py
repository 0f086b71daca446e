"""Draw one row's posterior from its samples."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightnson._base import checks
from lightnson._base.checks import Seed
from lightnson._outputs.base import Output
from lightnson._posterior.posterior import Posterior
from lightnson.backends.arrays import Array

from ._axes import literal, pyplot, several
from ._observed import read_observed

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

# With more outputs than these, the panels would be too small to read.
_MOST_MARGINALS = 36
_MOST_PAIRED = 10
_MOST_DOTS = 2_000  # samples in the panel of a pair
_BINS = 60
_MOST_TICKS = 12
_LEAST_NOTED = 0.02  # the probability from which a point mass is labelled
_JITTER = 0.3  # by which a pair's dots are moved off their classes and ratings, in steps
# A panel reaches this many interquartile ranges beyond each quartile, as long as the share of the
# samples that it cuts from that end stays between the two limits.
_REACH = 4
_LEAST_CUT = 0.002
_MOST_CUT = 0.02
_MARK = "lightnson density of "  # in the id of what is drawn, for a later call to find


class _Output(NamedTuple):
    """What is shown of one output."""

    name: str
    draws: Array
    observed: float  # or NaN
    given: bool
    column: Output

    @property
    def is_mass(self) -> Array:
        """Which draws are values with a probability of their own."""
        domain = self.column.domain
        return domain.has_cells & (domain.width(self.column.forward(self.draws)[0]) > 0)

    @property
    def span(self) -> tuple[float, float]:
        """The range to show. Heavy tails lose more, or they would squeeze the bulk into a bin."""
        if self.column.kind in ("category", "angle"):
            return self.column.support
        levels = np.array([_LEAST_CUT, _MOST_CUT, 0.25])
        outer_low, inner_low, lower_quartile = np.quantile(self.draws, levels)
        outer_high, inner_high, upper_quartile = np.quantile(self.draws, 1 - levels)
        reach = _REACH * (upper_quartile - lower_quartile)
        low = np.clip(lower_quartile - reach, outer_low, inner_low)
        high = np.clip(upper_quartile + reach, inner_high, outer_high)
        return low, high


def _read(
    posterior: Posterior, y: Any, color: str | None, most: int, n: int, random_state: Seed
) -> list[_Output]:
    """Check the arguments of a plot for up to `most` outputs, and draw n samples of each."""
    checks.instance("posterior", posterior, Posterior)
    if len(posterior) != 1:
        raise ValueError(f"this plot shows one row, not {len(posterior)}; choose it: posterior[0]")
    names = posterior.output_names
    if len(names) > most:
        raise ValueError(
            f"this plot shows up to {most} outputs, not {len(names)}; "
            "choose some: posterior.marginal([0, 1, 2])"
        )
    if not (color is None or pyplot().matplotlib.colors.is_color_like(color)):
        raise ValueError(f"color must be one of matplotlib's colours, got {color!r}")
    observed = read_observed(posterior, {} if y is None else y)
    if len(observed) != 1:
        raise ValueError(f"y must be the one row that is shown, but has {len(observed)}")
    draws = posterior.sample(checks.integer("n_samples", n, 2), random_state=random_state)[:, 0]
    draws = posterior._kinds.to_codes(draws)
    given = posterior._given[:, 0]
    kinds = posterior._kinds.outputs
    columns = zip(map(literal, names), draws.T, observed[0], given, kinds, strict=True)
    return [_Output(*column) for column in columns]


def _bin_edges(ax: "Axes", output: _Output) -> Array:
    """Return bins that look equally wide on this axis, even if it is logarithmic."""
    low, high = output.span
    if ax.get_xscale() == "log" and high > 0:
        low = max(low, output.draws[output.draws > 0].min())
    scale = ax.xaxis.get_transform()
    first, last = scale.transform([low, high])
    return np.unique(scale.inverted().transform(np.linspace(first, last, _BINS + 1)))


def _name_classes(axis: "Axis", output: _Output) -> None:
    """Put an output's labels on its axis, if it has few."""
    labels = output.column.labels
    if labels and len(labels.names) <= _MOST_TICKS:
        axis.set_ticks(range(len(labels.names)), [literal(str(label)) for label in labels.values])
        axis.set_tick_params(labelrotation=30)


def _masses(ax: "Axes", output: _Output, color: str, style: dict[str, Any]) -> None:
    """Draw a stem for each value with a probability. Beside a density, it has that as a note."""
    values, counts = np.unique(output.draws[output.is_mass], return_counts=True)
    low, high = output.span
    alone = output.is_mass.all()
    shown = ((low <= values) & (values <= high)) | (not alone)
    values = values[shown]
    chances = counts[shown] / len(output.draws)
    # Beside a density, a probability of 1 is the panel's height.
    transform = ax.transData if alone else ax.get_xaxis_transform()
    ax.vlines(values, 0, chances, color=color, lw=2, alpha=0.7, transform=transform, **style)
    ax.plot(values, chances, "o", color=color, markersize=4, transform=transform)
    if alone:
        ax.set_ylim(bottom=0, auto=True)
        return
    for value, chance in zip(
        values[chances >= _LEAST_NOTED], chances[chances >= _LEAST_NOTED], strict=True
    ):
        ax.annotate(
            f" {chance:.0%}", (value, chance), xycoords=transform, color=color, fontsize="small"
        )


def _density(ax: "Axes", output: _Output, color: str, label: str | None) -> None:
    """Draw a histogram whose height is the density, or a line for an output that has one value."""
    style: dict[str, Any] = {"label": label and literal(label), "gid": _MARK + output.name}
    stems = output.is_mass & (not output.given)
    if output.column.kind == "discrete" and np.unique(output.draws).size > _BINS * 2:
        stems[:] = False  # so many are better shown in bins
    rest = output._replace(draws=output.draws[~stems])
    edges = np.empty(0) if output.given or stems.all() else _bin_edges(ax, rest)
    if stems.any():
        _masses(ax, output, color, style if len(edges) < 2 else {})
    elif len(edges) < 2:
        ax.axvline(output.draws[0], color=color, linewidth=3, **style)
    if len(edges) >= 2:
        density = np.histogram(rest.draws, edges)[0] / len(output.draws) / np.diff(edges)
        # The outline keeps a very narrow one in sight.
        fill = pyplot().matplotlib.colors.to_rgba(color, 0.5)
        ax.stairs(density, edges, fill=True, facecolor=fill, edgecolor=color, lw=0.8, **style)
    if not np.isnan(output.observed):
        in_legend = "observed" in ax.get_legend_handles_labels()[1]
        name = None if in_legend else "observed"
        ax.axvline(output.observed, color="black", linestyle="--", label=name)
    _name_classes(ax.xaxis, output)
    ax.spines[["top", "right"]].set_visible(False)
    if not stems.all():
        ax.set_yticks([])
        ax.spines["left"].set_visible(False)


def _choose_color(axes: NDArray[Any], outputs: list[_Output], color: str | None) -> str:
    """Return the user's colour or the next one. Refuse axes that show other outputs."""
    for ax, output in zip(axes, outputs, strict=True):
        marks = (artist.get_gid() or "" for artist in ax.get_children())
        shown = [mark.removeprefix(_MARK) for mark in marks if mark.startswith(_MARK)]
        if shown and shown[0] != output.name:
            raise ValueError(f"the axes for {output.name!r} already show {shown[0]!r}")
    return f"C{len(shown)}" if color is None else color


def _share(axes: NDArray[Any]) -> None:
    """Give each column of a corner one x, and each row one y, unless the user has shared them."""
    for i, j in zip(*np.tril_indices(len(axes), -1), strict=True):
        ax = axes[i, j]
        if len(ax.get_shared_x_axes().get_siblings(ax)) == 1:
            ax.sharex(axes[j, j])
        if j > 0 and len(ax.get_shared_y_axes().get_siblings(ax)) == 1:
            ax.sharey(axes[i, 0])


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

    Pass them to a second call to compare two posteriors. A given output is a thick line. Values
    with a probability of their own are stems.

    Args:
        posterior: One row, such as ``p[0]``, of up to 36 outputs.
        y: That row's observed outputs, to mark: an array, a frame, or ``{output: value}``.
        axes: At least D axes to draw on. A logarithmic x axis gets logarithmic bins.
        color: None takes the next one.
        label: This posterior's name in the legend.
        n_samples: How many to draw. The outermost 0.2% at each end are not shown, or up to 2%
            of a heavy tail.
        random_state: A seed or a NumPy generator.
    """
    outputs = _read(posterior, y, color, _MOST_MARGINALS, n_samples, random_state)
    most_columns = 4 if len(outputs) <= 16 else 6
    rows = math.ceil(len(outputs) / most_columns)
    columns = math.ceil(len(outputs) / rows)
    axes = several(axes, len(outputs), columns, size=(3, 2.3))
    color = _choose_color(axes, outputs, color)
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
    side = float(np.clip(7 / d, 1.4, 3))  # inches for a panel
    axes = several(axes, d * d, d, (side, side)).reshape(d, d)
    if d > 1 and axes[1, 1].get_shared_y_axes().joined(axes[1, 1], axes[1, 0]):
        raise ValueError("the axes must not share y, since the diagonal shows densities")
    color = _choose_color(axes.diagonal(), outputs, color)
    _share(axes)
    draws = np.array([output.draws[:_MOST_DOTS] for output in outputs])
    low, high = np.transpose([output.span for output in outputs])[..., None]
    shown = (low <= draws) & (draws <= high)
    rng = np.random.default_rng(0)
    for dots, output in zip(draws, outputs, strict=True):
        if output.column.kind in ("category", "discrete") and not output.given:
            classes = output.column.classes
            step = output.column.step or np.diff([] if classes is None else classes).min(initial=1)
            dots += step * rng.uniform(-_JITTER, _JITTER, len(dots))
    for (i, j), ax in np.ndenumerate(axes):
        if j > i:
            ax.set_axis_off()
            continue
        if i == j:
            _density(ax, outputs[i], color, label)
        else:
            both = shown[i] & shown[j]
            ax.scatter(draws[j, both], draws[i, both], s=4, color=color, alpha=0.3, lw=0)
            ax.plot(outputs[j].observed, outputs[i].observed, "k+", markersize=11, mew=2)
            ax.set_ylabel(outputs[i].name if j == 0 else "")
            _name_classes(ax.yaxis, outputs[i])
        ax.set_xlabel(outputs[j].name if i == d - 1 else "")
        ax.tick_params(labelbottom=i == d - 1, labelleft=j == 0)
    handles, labels = axes[0, 0].get_legend_handles_labels()
    if handles:
        axes[0, -1].legend(handles, labels, loc="upper right").set_in_layout(False)
    return axes
