"""A fitted model: column maps, and a list of members with their weights."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lightnson._columns.inputs import Inputs
from lightnson._columns.outputs import Outputs
from lightnson.backends.arrays import Array

from .calibration import Calibration
from .member import Member


@dataclass(frozen=True)
class Ensemble:
    """p(y | x) = Σ weight · member's density, carried to the user's units by the column maps."""

    inputs: Inputs
    outputs: Outputs
    members: list[Member]
    weights: list[float]
    node_names: dict[str, tuple[int, ...]]  # from the user's graph
    histories: list[dict[str, list[float]]]
    seen: list[Array]  # for each member, the fingerprints that it keeps of its training rows
    calibration: Calibration | None = None  # it holds for these very members, weights and maps

    @cached_property
    def cache(self) -> dict[str, Any]:
        """What one query works out that the next can use. It is never saved."""
        return {}

    def with_outputs(self, outputs: Outputs) -> "Ensemble":
        """Return the model under other maps, with which its members' walls and cells move."""
        members = [
            m if m.layout.plain else m.rebuilt(m.recipe, outputs.domains) for m in self.members
        ]
        return replace(self, outputs=outputs, members=members)

    @property
    def dtype(self) -> str:
        """The members' float type."""
        return self.members[0].layout.dtype.name

    @property
    def output_names(self) -> list[str]:
        """The outputs' names, made up where the user gave none."""
        return self.outputs.names or [f"y{j}" for j in range(len(self.outputs))]
