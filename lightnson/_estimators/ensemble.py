"""A fitted model: column maps and weighted members, which turn inputs into components."""

import itertools
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from lightnson._inference.components import Component
from lightnson._outputs.outputs import Outputs
from lightnson._posterior.calibration import Calibration
from lightnson._posterior.queries import Predict, Provider
from lightnson._tables import support
from lightnson._tables.drifts import output_shifts
from lightnson._tables.inputs import Inputs
from lightnson._tables.numbers import N_FILLS
from lightnson.backends.arrays import Array
from lightnson.backends.layout import Layout
from lightnson.backends.protocol import Backend

from .extrapolation import Trend, Trends
from .member import Member


@dataclass(frozen=True)
class Ensemble(Provider):
    """p(y | x) = Σ weight · member's density, carried to the user's units by the column maps."""

    inputs: Inputs
    outputs: Outputs
    members: list[Member]
    weights: list[float] = field()  # this hides the default of `Provider`
    node_names: dict[str, tuple[int, ...]]  # from the user's graph
    histories: list[dict[str, list[float]]]
    seen: list[Array]  # for each member, the fingerprints that it keeps of its training rows
    calibration: Calibration | None = None  # it holds for these very members, weights and maps

    kind: ClassVar[str] = "NSON"

    def with_outputs(self, outputs: Outputs) -> "Ensemble":
        """Return the model under other maps, with which its members' walls and cells move."""
        members = [m if m.layout.plain else m.rebuilt(m.recipe, outputs) for m in self.members]
        return replace(self, outputs=outputs, members=members)

    @property
    def layouts(self) -> list[Layout]:
        """The members' graphs."""
        return [member.layout for member in self.members]

    def predictor(self, backend: Backend, x: Array) -> Predict:
        """Return the networks on a device, for compact inputs (n, C) or any of their rows."""
        return _Predictor(backend, self, x).components

    def in_doubt(self, x: Array) -> Array:
        """Return which rows need stand-ins."""
        return support.needs_stand_ins(self.inputs, x)

    def extrapolated(self, x: Array) -> Array:
        """Return which rows have a new level, or a value far outside the range."""
        return support.extrapolated(self.inputs, x)


def _level_slopes(member: Member, model: Ensemble) -> Array:
    """Return how a member's offsets move with the levels of the series that drift, (V, drifts)."""
    scales = np.array([column.map.scale for column in model.outputs.columns])
    shifts = output_shifts(model.inputs.drifts, len(scales)) / scales[:, None]
    slopes = [node.frame @ shifts[[*node.parents, *node.outputs]] for node in member.layout.nodes]
    return np.concatenate(slopes, dtype=member.layout.dtype)


class _Predictor:
    """Serves compact inputs x (n, C), or any of their rows."""

    def __init__(self, backend: Backend, model: Ensemble, x: Array) -> None:
        self._backend = backend
        self._inputs = model.inputs
        self._weights = model.weights
        members = model.members
        self._trends: list[Trend] = []
        beyond = np.flatnonzero((np.abs(x - model.inputs.clip(x)) > 0).any(axis=0))
        if len(beyond):
            if "trends" not in model.cache:
                model.cache["trends"] = [Trends(member, model.inputs) for member in members]
            members = [each.member for each in model.cache["trends"]]
            trends = backend.map(lambda each: each.along(beyond), model.cache["trends"])
            self._trends = [Trend(*arrays) for arrays in backend.upload(trends)]
        self._level_slopes = []
        if model.inputs.drifts:
            (self._level_slopes,) = backend.upload([[_level_slopes(m, model) for m in members]])
        backend.prepare(member.layout for member in members)
        self._members = Member.together_on(backend, members)

    def components(self, x: Array, batch: int, stand_ins: bool) -> list[Component]:
        """Return these rows' components, on the device. As a rule there is one for each member.

        The networks see a multiple of `batch` rows. With `stand_ins`, there are N_FILLS
        components, which have different values in the cells that are in doubt.
        """
        n = len(x)
        x = np.concatenate([x, np.zeros((-n % batch, x.shape[1]), x.dtype)])
        if stand_ins:
            versions = support.with_stand_ins(self._inputs, x)
            # They are dealt to the members in proportion to their weights.
            middles = (np.arange(N_FILLS) + 0.5) / N_FILLS
            owners = np.searchsorted(np.cumsum(self._weights), middles).tolist()
            weights = [1 / N_FILLS] * N_FILLS
        else:
            versions = x[None]
            owners = list(range(len(self._members)))
            weights = self._weights
        distances = support.beyond_edges(self._inputs, x) if self._trends else ()
        placed, beyond = self._backend.upload([self._inputs.clip(versions), distances])

        components = []
        for owner, rows, weight in zip(owners, itertools.cycle(placed), weights):
            member = self._members[owner]
            theta = member.parameters(self._backend, rows)
            if beyond:
                theta = self._trends[owner].apply(self._backend, theta, *beyond)
            if self._level_slopes:
                levels = rows[:, len(self._inputs.owners) :]
                shifts = self._backend.product(self._level_slopes[owner], levels.T.copy())
                theta = theta._replace(offset=theta.offset + shifts)
            components.append(Component(member.layout, theta, weight))
        return components if n == len(x) else [c.take(slice(n)) for c in components]
