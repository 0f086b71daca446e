"""How a kernel's work is split. Its first argument says which part one call is to do."""

from typing import TypeAlias

from .jit import inline

Part: TypeAlias = tuple[int, int]  # its number, and how many there are
Span: TypeAlias = tuple[int, int]  # from, and up to


@inline
def span(part: Part, size: int, step: int) -> Span:
    """Return a part's share of so many items, cut at multiples of `step`."""
    index, count = part
    n_steps = (size + step - 1) // step
    stop = n_steps * (index + 1) // count * step
    return n_steps * index // count * step, stop if stop < size else size
