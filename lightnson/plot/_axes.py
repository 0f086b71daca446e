"""Find axes to draw on. matplotlib is not imported until then."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lightnson._base import checks

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def pyplot() -> Any:
    """Return matplotlib's module of that name."""
    try:
        import matplotlib.pyplot as plt
    except ModuleNotFoundError as error:
        raise ImportError("lightnson.plot needs matplotlib; pip install matplotlib") from error
    return plt


def single(ax: "Axes | None", size: tuple[float, float] = (5.5, 4.2)) -> "Axes":
    """Return the user's axes, or those of a new figure of so many inches."""
    plt = pyplot()
    if ax is None:
        return plt.subplots(figsize=size, layout="constrained")[1]
    checks.instance("ax", ax, plt.Axes)
    return ax


def several(axes: Any, count: int, columns: int, size: tuple[float, float]) -> NDArray[Any]:
    """Return the first of the user's axes in a flat array, or new ones of this size each."""
    plt = pyplot()
    if axes is None:
        rows = -(-count // columns)
        figure = plt.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
        axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    flat = np.array(axes, object).ravel()
    if len(flat) < count or not all(isinstance(ax, plt.Axes) for ax in flat):
        raise ValueError(f"axes must hold {count} matplotlib Axes, but has {len(flat)} items")
    return flat[:count]


def literal(name: object) -> str:
    """Return a name that matplotlib neither reads as a formula, nor hides for its underscore."""
    return " " * str(name).startswith("_") + str(name).replace("$", r"\$")
