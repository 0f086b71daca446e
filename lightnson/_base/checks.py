"""Checks of single arguments, and warnings that point at the user's line."""

import inspect
import math
import numbers
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

Label: TypeAlias = int | str  # a column, by index or by name
Seed: TypeAlias = "int | np.random.Generator | np.random.RandomState | None"

_MOST_LISTED = 8  # items in a message


def is_integer(value: Any) -> bool:
    """Return whether this is a whole-number type other than bool."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_text(value: Any, text: str) -> bool:
    """Compare an argument with a word, even if it is an array."""
    return isinstance(value, str) and value == text


def integer(name: str, value: Any, minimum: int) -> int:
    """Return an argument that must be an integer of at least `minimum`."""
    if not is_integer(value) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    return int(value)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Return an argument that must be a number strictly between `low` and `high`."""
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not low < float(value) < high
    ):
        raise ValueError(f"{name} must be a number in ({low:g}, {high:g}), got {value!r}")
    return float(value)


def choice(name: str, value: Any, options: Collection[Any]) -> Any:
    """Return an argument that must be one of the options."""
    if not isinstance(value, str | bool | np.bool_ | None) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}")
    return value


def instance(name: str, value: Any, *kinds: type) -> None:
    """Raise unless an argument is of one of these classes."""
    if not isinstance(value, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise ValueError(f"{name} must be of type {wanted}, not {type(value).__name__}")


def float_type(value: Any) -> str:
    """Return the name of a float type, given as that or as NumPy's type."""
    name = np.dtype(value).name if isinstance(value, type | np.dtype) else value
    return str(choice("dtype", name, ("float32", "float64")))


def widths(hidden: Any) -> tuple[int, ...]:
    """Return the widths of an MLP's layers."""
    if isinstance(hidden, str) or not isinstance(hidden, Sequence):
        raise ValueError(f"hidden must be a tuple of widths, such as (64,); got {hidden!r}")
    return tuple(integer("each width in hidden", width, 1) for width in hidden)


def is_cupy(value: Any) -> bool:
    """Return whether this is an array of CuPy's, which is not imported for the answer."""
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def on_host(value: Any) -> Any:
    """Copy a CuPy array to NumPy, and leave anything else as it is."""
    return value.get() if is_cupy(value) else value


def generator(random_state: Seed) -> "np.random.Generator":
    """Return a generator for `random_state`. NumPy's global state is never involved."""
    if isinstance(random_state, np.random.RandomState):
        return np.random.default_rng(random_state.randint(2**31, size=4))
    if random_state is not None and not isinstance(random_state, np.random.Generator):
        integer("random_state", random_state, 0)
    return np.random.default_rng(random_state)


def position(argument: str, label: Any, names: Sequence[str], what: str = "output") -> int:
    """Return the index of a column that `argument` gave by index or by name."""
    if is_integer(label) and 0 <= label < len(names):
        if str(label) in names and names[label] != str(label):
            raise ValueError(
                f"{argument} names {what} {label}, which is one column's position and another's "
                f"label; write {str(label)!r} for the label"
            )
        return int(label)
    if isinstance(label, str) and label in names:
        return list(names).index(label)
    raise ValueError(
        f"{argument} names the unknown {what} {label!r}; "
        f"give an index below {len(names)} or one of {listed(names)}"
    )


def listed(items: Sequence[Any], spell: Callable[[Any], str] = repr) -> str:
    """Return the first few items, for a message."""
    shown = ", ".join(spell(item) for item in items[:_MOST_LISTED])
    n_more = len(items) - _MOST_LISTED
    return f"{shown} and {n_more} more" if n_more > 0 else shown


def warn(message: str) -> None:
    """Warn at the first caller outside this package."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(("lightnson.", "contextlib")):
        frame = frame.f_back
        level += 1
    warnings.warn(message, UserWarning, stacklevel=level)
