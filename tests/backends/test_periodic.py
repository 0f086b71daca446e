"""Periodic embeddings on every backend, against their formula and finite differences."""

import numpy as np
import oracles
import pytest
from builders import random_member, seeds
from hypothesis import given, settings

from lightnson.backends import get_backend
from lightnson.backends.protocol import N_MIXED, N_WAVES, Waves


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("float64", 1e-12)])
@pytest.mark.parametrize("n_rows", [1, 37, 64])
def test_an_embedding_is_its_formula(backend, dtype, tolerance, n_rows):
    ops = get_backend(backend)
    rng = np.random.default_rng(0)
    features = rng.uniform(-5, 5, (n_rows, 5)).astype(dtype)
    shapes = (3, N_WAVES), (3, N_WAVES), (3, N_MIXED, N_WAVES), (3,)
    waves = Waves(*(rng.normal(size=shape).astype(dtype) for shape in shapes))
    out = ops.empty((3 * N_MIXED, n_rows), dtype)
    ops.embed(ops.to_device(features), Waves(*map(ops.to_device, waves)), out)
    (found,) = ops.to_host([out])
    for i, m, row in np.ndindex(3, N_MIXED, n_rows):
        turns = waves.frequency[i] * np.float64(features[row, i]) + waves.phase[i]
        expected = waves.gain[i] * waves.mix[i, m] @ np.cos(2 * np.pi * turns)
        assert found[i * N_MIXED + m, row] == pytest.approx(expected, abs=tolerance)


@settings(max_examples=4)
@given(seed=seeds)
def test_its_gradients_match_differences(seed, backend):
    ops = get_backend(backend)
    rng = np.random.default_rng(seed)
    member = random_member(seed, "logistic", "full", periodic=2.0)
    member.weights["periodic.gain"][:] = rng.normal(size=2)
    n = int(rng.integers(1, 70))
    batch = rng.uniform(-2, 2, (n, 2)), rng.normal(size=(4, n)), rng.uniform(0, 2 / n, n)
    out = {name: ops.to_device(np.full_like(w, np.nan)) for name, w in member.weights.items()}
    member.on(ops).gradient(ops, tuple(map(ops.to_device, batch)), out)
    found = dict(zip(out, ops.to_host(list(out.values())), strict=True))
    unused = {name: gradient.copy() for name, gradient in found.items()}
    for name in "layer0.weight", "layer0.embedded", *(f"periodic.{f}" for f in Waves._fields):
        numeric = oracles.central_differences(
            lambda: member.gradient(get_backend("numpy"), batch, unused), member.weights[name]
        )
        oracles.assert_gradient(found[name].ravel(), np.ravel(numeric))
