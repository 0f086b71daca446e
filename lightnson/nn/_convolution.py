"""The encoder for inputs on a grid: convolutions, and then an MLP.

A layer of width 1 turns each cell into channels, and residual layers of width 3 mix neighbours.
Their result, the maps, is what an output on the grid reads at its own place. Further layers halve
the maps until few places are left, which the MLP reads beside the other features.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend, Filter

from ._layers import DenseLayers, Layer, Masks
from ._periodic import Periodic

_FIRST_BIAS_RANGE = 2.0  # it spreads the channels' bends over a standardised cell's values
_LATER_BIAS_RANGE = 0.1
_RESIDUAL_GAIN = 0.5  # so that a few layers together keep the activations near unit size
_MOST_SUMMARY_PLACES = 12


class _Convolution(NamedTuple):
    """One layer's structure. Along each axis, place q reads the places q · stride + offsets."""

    name: str
    n_read: int  # channels
    shape: tuple[int, ...]  # of the maps that it reads
    offsets: tuple[int, ...] = (0,)
    stride: int = 1

    @property
    def residual(self) -> bool:
        return len(self.offsets) > 1 and self.stride == 1

    @property
    def result_shape(self) -> tuple[int, ...]:
        return tuple(-(-size // self.stride) for size in self.shape)

    @property
    def steps(self) -> list[tuple[int, ...]]:
        """Each tap's offsets, without those that would always fall outside."""
        by_axis = [[step for step in self.offsets if abs(step) < size] for size in self.shape]
        return list(itertools.product(*by_axis))

    def tables(self) -> tuple[Array, Array]:
        """Return a `Filter`'s taps and readers."""
        corners = self.stride * np.indices(self.result_shape).reshape(len(self.shape), -1).T
        positions = corners[:, None] + self.steps
        inside = ((positions >= 0) & (positions < self.shape)).all(axis=2)
        places = np.ravel_multi_index(tuple(positions.T), self.shape, mode="clip").T
        readers = np.full((math.prod(self.shape), len(self.steps)), -1)
        reader, tap = np.nonzero(inside)
        readers[places[inside], tap] = reader
        return np.where(inside, places, -1), readers

    def filter(self, arrays: Mapping[str, Array]) -> Filter:
        return Filter(*(arrays[f"{self.name}.{field}"] for field in Filter._fields))


class GridTape(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    convolutions: list[Layer]
    dense: list[Layer]
    maps: Array  # (channels, places, n)
    # What the outputs on the grid send back to the maps, if there are any such.
    maps_gradient: Array | None = None


def _flat(maps: Array) -> Array:
    """View maps as a matrix with a row for each channel."""
    return maps.reshape(len(maps), -1)


class GridEncoder:
    """An `Encoder` for features of which some lie on a grid.

    Args:
        cells: (channels, height, width) the feature in each cell.
        others: The remaining features.
        n_channels: Of each layer.
        dilations: For each residual layer, how far apart the places are that it mixes.
        hidden: The widths of the MLP's layers.
        embedding: For the first of the other features.
    """

    def __init__(
        self,
        cells: Array,
        others: Array,
        n_channels: int,
        dilations: Sequence[int],
        hidden: tuple[int, ...],
        embedding: Periodic | None,
    ) -> None:
        self._cells = cells
        self._others = others
        self._n_channels = n_channels
        shape = cells.shape[1:]
        layers = [_Convolution("convolution0", len(cells), shape)]

        def append(offsets: tuple[int, ...], stride: int) -> None:
            name = f"convolution{len(layers)}"
            layers.append(_Convolution(name, n_channels, layers[-1].result_shape, offsets, stride))

        for dilation in dilations:
            append((-dilation, 0, dilation), 1)
        self._n_full = len(layers)  # the layers that keep every place
        while math.prod(layers[-1].result_shape) > _MOST_SUMMARY_PLACES:
            append((0, 1) if dilations else (-1, 0, 1), 2)  # some layers' taps must overlap
        self._layers = layers
        n_summary = n_channels * math.prod(layers[-1].result_shape)
        self._mlp = DenseLayers(len(others) + n_summary, hidden, embedding)

    @property
    def width(self) -> int:
        return self._mlp.width

    @property
    def layer_widths(self) -> tuple[int, ...]:
        widths = (self._n_channels * math.prod(layer.result_shape) for layer in self._layers)
        return *widths, *self._mlp.layer_widths

    @property
    def n_masked(self) -> int:
        return self._mlp.n_masked

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for layer in self._layers:
            shapes[f"{layer.name}.weight"] = self._n_channels, len(layer.steps), layer.n_read
            shapes[f"{layer.name}.bias"] = (self._n_channels,)
        return shapes | self._mlp.shapes

    @cached_property
    def tables(self) -> dict[str, Array]:
        tables = {"cells": self._cells.ravel(), "others": self._others}
        for layer in self._layers:
            tables[f"{layer.name}.taps"], tables[f"{layer.name}.readers"] = layer.tables()
        return tables

    @property
    def decayed(self) -> set[str]:
        return self._mlp.decayed | {f"{layer.name}.weight" for layer in self._layers[1:]}

    def initial_weights(self, rng: "np.random.Generator") -> dict[str, Array]:
        weights = {}
        for i, layer in enumerate(self._layers):
            shape = self.shapes[f"{layer.name}.weight"]
            gain = _RESIDUAL_GAIN if layer.residual else 1.0
            bias_range = _LATER_BIAS_RANGE if i else _FIRST_BIAS_RANGE
            scale = gain / math.sqrt(math.prod(shape[1:]))
            weights[f"{layer.name}.weight"] = rng.normal(0, scale, shape)
            weights[f"{layer.name}.bias"] = rng.uniform(-bias_range, bias_range, shape[0])
        return weights | self._mlp.initial_weights(rng)

    def forward(
        self,
        backend: Backend,
        weights: Mapping[str, Array],
        features: Array,
        dropout: Masks | None = None,
    ) -> tuple[Array, GridTape]:
        n = features.shape[1]
        dense = backend.empty((self._mlp.n_features, n), features.dtype)
        backend.take_columns(features.T, weights["others"], dense[: len(self._others)])
        x = backend.empty((self._cells.size, n), features.dtype)
        backend.take_columns(features.T, weights["cells"], x)
        maps = [x.reshape(len(self._cells), -1, n)]
        tape = []
        for layer in self._layers:
            x = maps[-1]
            z = backend.convolve(x, layer.filter(weights))
            if layer is self._layers[-1]:
                out = dense[len(self._others) :].reshape(z.shape)
            else:
                out = backend.empty(z.shape, z.dtype)
            residual = _flat(x) if layer.residual else None
            backend.activate(_flat(z), weights[f"{layer.name}.bias"], None, residual, _flat(out))
            tape.append(Layer(x, z, layer.residual))
            maps.append(out)
        hidden, dense_tape = self._mlp.forward(backend, weights, dense, dropout)
        return hidden, GridTape(tape, dense_tape, maps[self._n_full])

    def backward(
        self,
        backend: Backend,
        weights: Mapping[str, Array],
        tape: GridTape,
        upstream: Array,
        gradients: Mapping[str, Array],
    ) -> None:
        self._mlp.backward(backend, weights, tape.dense, upstream, gradients)
        upstream = self._mlp.feature_gradient(backend, weights, tape.dense, upstream)
        upstream = upstream[len(self._others) :]
        for i, layer in reversed(list(enumerate(self._layers))):
            inputs, slope, residual, _ = tape.convolutions[i]
            upstream = upstream.reshape(slope.shape)
            if i == self._n_full - 1 and tape.maps_gradient is not None:
                backend.add(tape.maps_gradient, upstream)
            backend.activate_backward(
                _flat(slope), _flat(upstream), gradients[f"{layer.name}.bias"]
            )
            if not residual:
                upstream = backend.empty(inputs.shape, inputs.dtype) if i else None
            by_weight = gradients[f"{layer.name}.weight"]
            own_filter = layer.filter(weights)
            backend.convolve_backward(inputs, own_filter, slope, by_weight, upstream, residual)
