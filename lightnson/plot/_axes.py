"""Find axes to draw on. matplotlib is not imported until then."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lightnson._base import checks

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def pyplot() -> Any:
    """Import and return `matplotlib.pyplot`, or say how to install it."""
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
    """Return `count` axes in a flat array: the user's first ones, or new ones of `size` inches."""
    plt = pyplot()
    if axes is None:
        rows = math.ceil(count / columns)
        figure = plt.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
        axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    flat = np.array(axes, object).ravel()
    if len(flat) < count or not all(isinstance(ax, plt.Axes) for ax in flat):
        raise ValueError(f"axes must hold {count} matplotlib Axes, but has {len(flat)} items")
    return flat[:count]


def literal(name: object) -> str:
    """Return a name that matplotlib neither reads as a formula, nor hides for its underscore."""
    text = str(name).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text
