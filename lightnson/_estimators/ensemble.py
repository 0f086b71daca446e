"""A fitted model: column maps and weighted members, which turn inputs into components."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from lightnson._files.upgrade import N_FILLS
from lightnson._inference.components import Component
from lightnson._outputs.outputs import Outputs
from lightnson._posterior.calibration import Calibration
from lightnson._posterior.queries import Predict, Provider
from lightnson._tables.drifts import output_shifts
from lightnson._tables.inputs import Inputs
from lightnson._tables.table import Table
from lightnson.backends.arrays import Array
from lightnson.backends.layout import Layout, Theta
from lightnson.backends.protocol import Backend

from .guard import (
    LEARNED,
    MOST_PLAIN,
    N_SHARES,
    UNFAMILIAR,
    Guard,
    Reading,
    has_new_level,
    warn_of_unfamiliar,
    widened,
)
from .lone_row import LoneRow
from .member import Member
from .stand_ins import StandIns, Trend, Trends, beyond_edges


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
    guard: Guard | None = None  # a model with inputs has this, or else the next if it is older
    stand_ins: StandIns | None = None
    n_observed: Sequence[float] = ()  # the values of each output that it learned from, if known
    n_rows: int = 0  # that its last fit had, if known

    kind: ClassVar[str] = "NSON"

    def with_outputs(self, outputs: Outputs) -> "Ensemble":
        """Return the model under other maps, with which its members' walls and cells move."""
        count = len(self.members)
        every = [m if m.layout.plain else m.rebuilt(m.recipe, outputs) for m in self.every_member]
        guard = self.guard and replace(self.guard, plain=every[count], for_gaps=every[count + 1])
        return replace(self, outputs=outputs, members=every[:count], guard=guard)

    @property
    def every_member(self) -> list[Member]:
        """The members, and then the guard's."""
        return self.members + ([self.guard.plain, self.guard.for_gaps] if self.guard else [])

    @property
    def layouts(self) -> list[Layout]:
        """Their graphs."""
        return [member.layout for member in self.every_member]

    def read(self, table: Table, backend: Backend) -> Array:
        """Return the rows of a query: compact inputs, and what the guard adds to them."""
        x = self.inputs.encode(table, self.dtype)
        if not self.guard:
            return x
        changed = sum(self.inputs.changed(table).values(), np.zeros(len(x)))
        return self.guard.read(backend, x, changed)

    def predictor(self, backend: Backend, x: Array) -> Predict:
        """Return the networks on a device, for these rows of a query or any of them."""
        return _Predictor(backend, self, x).components

    def cases(self, x: Array) -> Array:
        """Return the guard's cases, or -1 for a row that needs stand-ins."""
        if self.stand_ins:
            return -1 * self.stand_ins.needed(self.inputs, x)
        return self.guard.cases(x) if self.guard else super().cases(x)

    def _are_far(self, x: Array) -> Array:
        if self.guard:
            return Reading.of(x, self.inputs).distance >= UNFAMILIAR
        no_history = np.isnan(x[:, len(self.inputs.owners) :]).any(axis=1)
        return no_history | self.inputs.are_far(x).any(axis=1)

    def extrapolated(self, x: Array) -> Array:
        """Return which rows have a new level, or lie far from the data."""
        return self._are_far(x) | has_new_level(self.inputs, x).any(axis=1)

    def warn_of_unfamiliar(self, table: Table, x: Array) -> None:
        """Warn of what training never saw in a table, whose rows of a query are x."""
        n_columns = len(self.inputs.n_levels)
        unusual = np.flatnonzero(self.guard.gap_states < LEARNED).tolist() if self.guard else []
        if old := self.stand_ins:
            unusual = [j for j, fills in enumerate(old.fills) if old.doubts[j][-1] or not fills]
        warn_of_unfamiliar(self.inputs, table, x[:, :n_columns], self._are_far(x), unusual)


def _level_slopes(member: Member, model: Ensemble) -> Array:
    """Return how a member's offsets move with the levels of the series that drift, (V, drifts)."""
    scales = np.array([column.map.scale for column in model.outputs.columns])
    shifts = output_shifts(model.inputs.drifts, len(scales)) / scales[:, None]
    slopes = [node.frame @ shifts[[*node.parents, *node.outputs]] for node in member.layout.nodes]
    return np.concatenate(slopes, dtype=member.layout.dtype)


class _Predictor:
    """Serves the rows x of a query, or any of them."""

    def __init__(self, backend: Backend, model: Ensemble, x: Array) -> None:
        self._backend = backend
        self._model = model
        inputs = model.inputs
        members = model.every_member
        if backend.xp is not np and not model.cases(x).any():  # which spares their transfer
            members = model.members
        self._trends: list[Trend] = []
        if model.stand_ins and (beyond := (np.abs(x - inputs.clip(x)) > 0).any(axis=0)).any():
            if "trends" not in model.cache:
                model.cache["trends"] = [Trends(m, inputs, model.stand_ins) for m in members]
            members = [each.member for each in model.cache["trends"]]
            trends = backend.map(
                lambda each: each.along(beyond.nonzero()[0]), model.cache["trends"]
            )
            self._trends = [Trend(*arrays) for arrays in backend.upload(trends)]
        self._level_slopes = []
        if inputs.drifts:
            (self._level_slopes,) = backend.upload([[_level_slopes(m, model) for m in members]])
        backend.prepare(member.layout for member in members)
        self._members = Member.together_on(backend, members)

    def _shares(self, case: int) -> list[tuple[int, float]]:
        """Return the member and the weight of each component."""
        weights = self._model.weights
        if case < 0:  # they are dealt to the members by their weights
            owners = np.searchsorted(np.cumsum(weights), (np.arange(N_FILLS) + 0.5) / N_FILLS)
            return [(owner, 1 / N_FILLS) for owner in owners.tolist()]
        n_shares, has_gap = divmod(case, 2)
        plain = MOST_PLAIN * n_shares / N_SHARES
        usual = [(len(weights) + 1, 1.0)] if has_gap else enumerate(weights)
        shares = [(owner, weight * (1 - plain)) for owner, weight in usual]
        return [share for share in [*shares, (len(weights), plain)] if share[1]]

    def _parameters(self, owners: tuple[int, ...], versions: Array) -> list[Theta]:
        """Run some members' networks, each on the next version of the rows."""
        backend, cache = self._backend, self._model.cache
        members = [self._members[owner] for owner in owners]
        if len(versions) > 1:
            return [
                m.parameters(backend, versions[i % len(versions)]) for i, m in enumerate(members)
            ]
        x = versions[0].astype(self._model.dtype, copy=False)
        distinct = {member.expansion_key: member for member in members}
        features = {key: member.expand(x) for key, member in distinct.items()}
        inputs = [(features[member.expansion_key], member.anchors_in(x)) for member in members]
        if len(x) == 1 and backend.name == "cpu" and not self._trends:
            key = f"lone row of {owners}"
            if key in cache:  # recording pays only if it is asked again
                cache[key] = cache[key] or LoneRow(backend, members, inputs)
                return cache[key](inputs)
            cache[key] = None
        return [m.forward(backend, *own) for m, own in zip(members, inputs, strict=True)]

    def components(self, x: Array, batch: int, case: int) -> list[Component]:
        """Return these rows' components, on the device. The networks see a multiple of `batch`."""
        backend, model = self._backend, self._model
        inputs = model.inputs
        n = len(x)
        if n % batch:
            x = np.concatenate([x, np.ones((-n % batch, x.shape[1]), x.dtype)])
        n_columns = len(inputs.n_levels)
        versions = x[None].copy()
        if model.stand_ins and case:
            versions = model.stand_ins.versions(inputs, x)
        versions[..., :n_columns] = inputs.clip(versions[..., :n_columns])
        (placed,), beyond = backend.upload(
            [[versions], beyond_edges(inputs, x) if self._trends else ()]
        )

        owners, weights = zip(*self._shares(case), strict=True)
        thetas = self._parameters(owners, placed)
        components = []
        for i, (owner, weight, theta) in enumerate(zip(owners, weights, thetas, strict=True)):
            rows = placed[i % len(placed)]
            member = self._members[owner]
            if beyond:
                theta = self._trends[owner].apply(backend, theta, *beyond)
            if owner == len(model.weights):
                theta = widened(member, theta, Reading.of(rows, inputs).plain_width)
            if self._level_slopes:
                levels = rows[:, len(inputs.owners) : n_columns].T.copy()
                levels = np.where(np.isnan(levels), 0, levels)
                shifts = backend.product(self._level_slopes[owner], levels)
                theta = theta._replace(offset=theta.offset + shifts)
            components.append(Component(member.layout, theta, weight))
        return components if n == len(x) else [c.take(slice(n)) for c in components]
