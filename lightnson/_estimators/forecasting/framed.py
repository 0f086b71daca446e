"""A model of framed windows, answering in the user's units.

A frame is a shift and a scale, which each node has anyway. So it goes into the nodes' parameters,
and every engine then works on the user's own values, with their cells and their ends.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from lightnson._estimators import storage
from lightnson._estimators.ensemble import Ensemble
from lightnson._estimators.guard import N_SHARES
from lightnson._files.records import parse
from lightnson._files.saving import pack_setting, unpack_setting
from lightnson._head.settings import make_layout
from lightnson._inference.components import Component, to_host
from lightnson._outputs.discrete import FEW_VALUES, DiscreteOutput
from lightnson._outputs.lattice import Lattice
from lightnson._outputs.maps import OutputMap
from lightnson._outputs.outputs import AnyOutput, Outputs
from lightnson._outputs.real import RealOutput, with_ends
from lightnson._posterior.pickling import register
from lightnson._posterior.queries import Predict, Provider
from lightnson.backends.arrays import Array
from lightnson.backends.layout import Layout, Theta
from lightnson.backends.protocol import Backend

from .framing import ZERO_COUNT, Framing

_N_GUARD_CASES = 2 * (N_SHARES + 1)
# A node's log scale is limited, so rows whose spreads differ more than this get other layouts.
_SCALE_STEP = 16.0
_N_SCALES = 512  # more than float64 has


def output_for(framing: Framing) -> AnyOutput:
    """Return one step ahead as an output. Whole numbers are their own z."""
    values = framing.values
    decimals = round(-math.log10(values.step or 1))
    lattice = Lattice(0.0, values.step, decimals, []) if values.step else None
    if lattice and values.step == 1:
        knots = heights = [-0.5, 0.5, 1.5, 2 * FEW_VALUES + 0.5]
        if values.are_counts:
            heights = [2 * ZERO_COUNT - framing.first_edge, framing.first_edge, *knots[2:]]
        ends = 0 if values.are_counts else None, None
        return DiscreteOutput(
            OutputMap(0.0, 1.0), lattice, [], *ends, knots, heights, [], allowed=(None, None)
        )
    real = RealOutput(OutputMap(0.0, framing.usual_spread), lattice=lattice, allowed=(None, None))
    return with_ends(real, (None if values.is_signed else 0.0, None))


@dataclass(frozen=True)
class Series:
    """Which series a forecast is of, and how to write that."""

    target: str
    time: str
    time_dtype: str  # a `DateType`'s name, or that of integers
    is_local: bool
    ids: dict[str, list[Any]]
    id_dtypes: dict[str, str]


@dataclass(frozen=True)
class Framed(Provider):
    """A row of x is the model's own, then its levels, its spread, and its number."""

    model: Ensemble
    outputs: Outputs
    series: Series
    past: Array  # (n, history) for each number
    ticks: Array  # (n, history + horizon)

    kind: ClassVar[str] = "Forecast"
    node_names: ClassVar[Mapping[str, tuple[int, ...]]] = {}  # type: ignore[misc]

    @property
    def weights(self) -> list[float]:  # type: ignore[override]
        """The members'."""
        return self.model.weights

    @cached_property
    def _scales(self) -> Array:
        return np.array([column.map.scale for column in self.model.outputs.columns])

    def _layouts(self, power: int) -> list[Layout]:
        """Return the members' graphs for spreads near this power of the step."""
        if (key := f"layouts {power}") not in self.cache:
            scales = self._scales * _SCALE_STEP**power
            self.cache[key] = [
                make_layout(
                    member.recipe,
                    member.structure,
                    [n.frame / scales[[*n.parents, *n.outputs]] for n in member.layout.nodes],
                    "float64",  # a level may be millions of spreads
                    self.outputs.domains,
                )
                for member in self.model.every_member
            ]
        return self.cache[key]

    @property
    def layouts(self) -> list[Layout]:
        """The members' graphs."""
        return self._layouts(0)

    def _split(self, x: Array) -> tuple[Array, Array, Array]:
        """Return the model's rows, and their levels (n, D) and spreads in units of z."""
        end = x.shape[1] - len(self.outputs) - 2
        unit = self.outputs.columns[0].map.scale
        return x[:, :end].astype(self.model.dtype), x[:, end:-2] / unit, x[:, -2] / unit

    def cases(self, x: Array) -> Array:
        """Return the guard's cases, for each power of the step."""
        own, _, spreads = self._split(x)
        powers = np.round(np.log(spreads) / math.log(_SCALE_STEP)).astype(int)
        return self.model.cases(own) + _N_GUARD_CASES * (powers + _N_SCALES)

    def extrapolated(self, x: Array) -> Array:
        """Return which windows are unlike those of training."""
        return self.model.extrapolated(self._split(x)[0])

    def _unframed(self, own: Component, power: int, levels: Array, spreads: Array) -> Component:
        layout = self._layouts(power)[self.model.layouts.index(own.layout)]
        theta = Theta(*(part.astype(np.float64) for part in own.theta))
        factors = spreads / _SCALE_STEP**power
        centres = np.array([column.map.centre for column in self.model.outputs.columns])
        origins = levels.T + centres[:, None] * spreads
        moves = [node.frame @ origins[[*node.parents, *node.outputs]] for node in layout.nodes]
        shifts = layout.values(theta, np.concatenate([rows.shift for rows in layout.rows]))
        offset = np.concatenate(moves) + factors * (theta.offset + shifts) - shifts
        # The parents' scales are tied to their node's own.
        is_scale = layout.mask("log_scale")[layout.predicted_rows, None]
        predicted = theta.predicted + is_scale * np.log(factors)
        return Component(layout, Theta(theta.bias, predicted, offset), own.weight)

    def predictor(self, backend: Backend, x: Array) -> Predict:
        """Return the model's networks, with each row's frame put into their parameters."""
        framed = self.model.predictor(backend, self._split(x)[0])

        def predict(x: Array, batch: int, case: int) -> list[Component]:
            own, levels, spreads = self._split(x)
            power, own_case = divmod(case, _N_GUARD_CASES)
            found = to_host(backend, framed(own, batch, own_case))
            found = [self._unframed(c, power - _N_SCALES, levels, spreads) for c in found]
            thetas = backend.upload([component.theta for component in found])
            return [c._replace(theta=Theta(*t)) for c, t in zip(found, thetas, strict=True)]

        return predict


def _pack(framed: Framed) -> tuple[dict[str, Any], dict[str, Array]]:
    header, arrays = storage.pack(framed.model)
    series = asdict(framed.series) | {"ids": pack_setting(framed.series.ids)}  # may hold dates
    header |= {"steps": asdict(framed.outputs), "series": series}
    return header, arrays | {"past": framed.past, "ticks": framed.ticks}


def _unpack(header: dict[str, Any], arrays: dict[str, Array]) -> Framed:
    arrays = dict(arrays)
    past, ticks = arrays.pop("past"), arrays.pop("ticks")
    outputs = parse(Outputs, header, "steps")
    series = Series(**header["series"] | {"ids": unpack_setting(header["series"]["ids"])})
    return Framed(storage.unpack(header, arrays), outputs, series, past, ticks)


register(Framed, _pack, _unpack)
