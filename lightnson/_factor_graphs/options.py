"""The settings of a question to a factor graph, and their defaults."""

from typing import NamedTuple

MEMORY = 2e9  # bytes that a junction tree may take
DAMPING = 0.3
TOL = 1e-6


class Options(NamedTuple):
    """The user's settings, checked."""

    method: str
    memory: float = MEMORY
    max_sweeps: int | None = None
    damping: float = DAMPING
    tol: float = TOL
    thorough: bool = True  # False keeps "auto" from the methods that take many seconds
