"""Convolutions on every backend, against SciPy's and against finite differences."""

import numpy as np
import oracles
import pytest
from builders import of_domains, random_structure
from scipy import ndimage

from lightnson._estimators.recipe import Recipe
from lightnson._estimators.training.jobs import start_member
from lightnson._estimators.training.rows import Sample
from lightnson.backends import get_backend
from lightnson.backends.domains import REAL_LINE
from lightnson.backends.protocol import Filter
from lightnson.nn._convolution import GridEncoder
from lightnson.nn._features import NO_CELLS, plan_features

# (channels, height, width)
GRIDS = [(1, 1, 1), (3, 1, 1), (1, 1, 29), (2, 3, 5), (1, 2, 1), (2, 7, 4)]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-12)])
@pytest.mark.parametrize(("shape", "dilation", "n"), [((5, 7), 1, 37), ((4, 3), 2, 130)])
def test_a_convolution_is_scipys(backend, dtype, tolerance, shape, dilation, n):
    ops = get_backend(backend)
    rng = np.random.default_rng(0)
    cells = np.arange(np.prod(shape)).reshape(1, *shape)
    tables = GridEncoder(cells, np.arange(0), 4, [dilation], (), None).tables
    weight = rng.normal(size=(7, 3, 3, 4)).astype(dtype)
    maps = rng.normal(size=(4, *shape, n)).astype(dtype)
    layer = weight.reshape(7, 9, 4), tables["convolution1.taps"], tables["convolution1.readers"]
    sums = ops.convolve(ops.to_device(maps.reshape(4, -1, n)), Filter(*map(ops.to_device, layer)))
    (found,) = ops.to_host([sums])

    dilated = np.zeros((7, 2 * dilation + 1, 2 * dilation + 1, 4))
    dilated[:, ::dilation, ::dilation] = weight
    for o in range(7):
        expected = sum(
            ndimage.correlate(maps[c], dilated[o, :, :, c, None], mode="constant") for c in range(4)
        )
        np.testing.assert_allclose(found[o].reshape(expected.shape), expected, atol=tolerance)


def grid_member(grid, placed, rng, **settings):
    """A random member whose grid has gaps in one channel, with two inputs and an output beside."""
    size = int(np.prod(grid))
    x = rng.normal(size=(60, size + 2))
    cells = 1 + rng.permutation(size).reshape(grid)
    x[::7, cells[0, 0, 0]] = np.nan
    output_cells = NO_CELLS
    n_outputs = 3
    if placed:
        placed_shape = min(grid[0], 2), *grid[1:]
        n_outputs = int(np.prod(placed_shape)) + 1
        output_cells = rng.permutation(n_outputs)[1:].reshape(placed_shape)
    structure = [
        node._replace(parents=node.parents[-2:]) for node in random_structure(rng, n_outputs)
    ]
    defaults = {"channels": 3, "dilations": (1, 2), "hidden": (5, 5), "periodic": 1.0}
    recipe = Recipe(n_kernels=2, kernel="logistic", **defaults | settings)
    features = plan_features(x, [0] * x.shape[1], cells, output_cells)
    sample = Sample(x, rng.normal(size=(60, n_outputs)), np.ones(60))
    member = start_member(
        recipe,
        structure,
        features,
        sample,
        of_domains([REAL_LINE] * sample.z.shape[1]),
        "float64",
        rng,
    )
    for name, weights in member.weights.items():
        if name.startswith(("readout", "head.weight")):
            weights[:] = rng.normal(0, 0.05, weights.shape)
    return member, (features.expand(x, "float64")[:35], sample.z.T[:, :35].copy(), rng.random(35))


@pytest.mark.parametrize("placed", [False, True])
@pytest.mark.parametrize("grid", GRIDS)
def test_gradients_match_differences(backend, grid, placed):
    ops = get_backend(backend)
    rng = np.random.default_rng(sum(grid))
    member, batch = grid_member(grid, placed, rng, hidden=() if grid == (1, 2, 1) else (5, 5))
    out = {name: ops.to_device(np.full_like(w, np.nan)) for name, w in member.weights.items()}
    member.on(ops).gradient(ops, tuple(map(ops.to_device, batch)), out)
    found = dict(zip(out, ops.to_host(list(out.values())), strict=True))
    assert ("readout.own" in found) == placed
    features, z, row_weights = batch
    plain = get_backend("numpy")

    for name, weights in member.weights.items():
        # Along a random direction, every entry counts.
        start = weights.copy()
        direction = rng.normal(size=start.shape)
        distance = np.zeros(1)

        def value(weights=weights, start=start, direction=direction, distance=distance):
            weights[:] = start + distance * direction
            terms = plain.log_prob(
                member.layout, member.forward(plain, features, z[:0]), z[..., None]
            )
            weights[:] = start
            return terms[..., 0].sum(axis=0) @ row_weights

        numeric = oracles.central_differences(value, distance)
        oracles.assert_gradient([np.sum(found[name] * direction)], numeric, np.abs(numeric[0]) + 1)


def test_an_output_reads_the_cells_round_its_own_place(backend):
    ops = get_backend(backend)
    member, _ = grid_member((1, 1, 29), True, np.random.default_rng(0), dilations=(1,))
    member.weights["head.weight"][:] = 0
    x = np.zeros((2, 31))
    x[1, member.features.cells[0, 0, 10]] = 1
    predicted = member.theta(ops, x).predicted
    layout = member.layout
    changed = []
    for place, output in enumerate(member.features.output_cells.ravel()):
        node, dim = layout.locate(output)
        row = layout.tables.source[layout.rows[node].shift[dim]]
        if abs(predicted[row, 0] - predicted[row, 1]) > 1e-12:
            changed.append(place)
    assert changed == [9, 10, 11]
