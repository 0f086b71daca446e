"""Run one peer for the scripts beside this, and print its answer and its seconds."""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.discrete.problems import (
    STEREO_CAP,
    STEREO_WEIGHT,
    ising,
    random_grid,
    stereo,
    words,
)
from benchmarks.report import median_seconds


def with_maxflow() -> Callable[[], float]:
    """Return the whole way from arrays to labels and their energy."""
    import maxflow

    unary, across, down = ising(480, 640)
    padded = np.pad(across, ((0, 0), (0, 1))), np.pad(down, ((0, 1), (0, 0)))
    directions = np.eye(9)[[5, 7]].reshape(2, 3, 3)

    def cut() -> float:
        graph = maxflow.Graph[float](unary[..., 0].size, unary.size)
        nodes = graph.add_grid_nodes(unary.shape[:2])
        for weights, structure in zip(padded, directions, strict=True):
            graph.add_grid_edges(nodes, weights, structure, symmetric=True)
        graph.add_grid_tedges(nodes, unary[..., 1], unary[..., 0])
        energy = graph.maxflow()
        graph.get_grid_segments(nodes)
        return energy

    return cut


def with_expansion() -> tuple[float, float]:
    """Return the energy and the seconds of PyMaxflow's alpha-expansion."""
    from maxflow import fastmin

    unary = stereo()
    states = np.arange(unary.shape[2])
    table = np.minimum(STEREO_WEIGHT * np.abs(states - states[:, None]), STEREO_CAP)
    start = time.perf_counter()
    labels = fastmin.aexpansion_grid(unary, table)
    seconds = time.perf_counter() - start
    return fastmin.energy_of_grid_labeling(unary, table, labels), seconds


def with_pgmax() -> Callable[[], float]:
    """Return 100 compiled sweeps and the marginals, in PGMax's float32."""
    import jax
    from pgmax import fgraph, fgroup, infer, vgroup

    unary, table = random_grid()
    pixels = vgroup.NDVarArray(num_states=8, shape=(100, 100))
    pairs = [[pixels[r, c], pixels[r, c + 1]] for r, c in np.ndindex(100, 99)]
    pairs += [[pixels[r, c], pixels[r + 1, c]] for r, c in np.ndindex(99, 100)]
    graph = fgraph.FactorGraph(variable_groups=pixels)
    graph.add_factors(fgroup.PairwiseFactorGroup(pairs, log_potential_matrix=-table))
    bp = infer.build_inferer(graph.bp_state, backend="bp")
    start = bp.init(evidence_updates={pixels: -unary})

    @jax.jit
    def run(arrays: object) -> jax.Array:
        arrays = bp.run(arrays, num_iters=100, damping=0.3, temperature=1.0)
        return infer.get_marginals(bp.get_beliefs(arrays))[pixels]

    return lambda: float(np.asarray(run(start), float)[..., 0].sum())


def with_crfsuite(data: Path) -> tuple[float, float]:
    """Return the objective at which training on nine folds stops. Loading is not timed."""
    import pycrfsuite

    trainer = pycrfsuite.Trainer(verbose=False)
    for pixels, letters in zip(*words(data, range(1, 10)), strict=True):
        features = [["bias", *map(str, np.flatnonzero(row))] for row in pixels]
        trainer.append(features, list(map(str, letters)))
    everything = {"feature.possible_states": True, "feature.possible_transitions": True}
    trainer.set_params({"c1": 0, "c2": 1, **everything})
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        trainer.train(f"{folder}/model")
        return trainer.logparser.last_iteration["loss"], time.perf_counter() - start


if __name__ == "__main__":
    if sys.argv[1] == "CRFsuite":
        print(*with_crfsuite(Path(sys.argv[2])))
    elif sys.argv[1] == "expansion":
        print(*with_expansion())
    else:
        work = {"PyMaxflow": with_maxflow, "PGMax": with_pgmax}[sys.argv[1]]()
        print(work(), median_seconds(work))
