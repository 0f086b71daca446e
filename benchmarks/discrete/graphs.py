"""Factor graphs: three large examples, the UAI 2014 models, and races with PyMaxflow and PGMax."""

import math
import resource
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import lightnson as ln
from benchmarks import report
from benchmarks.discrete.problems import ising, random_grid


def pictorial_structure(side: int = 100) -> ln.FactorGraph:
    """Return ten parts in a tree, each with a position and one of eight rotations."""
    rng, shape = np.random.default_rng(0), (side, side, 8)
    graph = ln.FactorGraph([math.prod(shape)] * 10)
    graph.add_factors(np.arange(10)[:, None], 2 * rng.normal(size=(10, math.prod(shape))))
    for child, parent in enumerate([0, 0, 2, 0, 4, 0, 6, 0, 8], 1):
        offset = *rng.uniform(-15, 15, 2), rng.integers(-1, 2)
        graph.add_factor((parent, child), ln.Spring(shape, offset, (0.05, 0.05, 0.5), cyclic=2))
    return graph


def segmentation(side: int = 480) -> ln.FactorGraph:
    """Return an Ising model of a noisy image."""
    unary, across, down = ising(side, side * 4 // 3)
    return ln.FactorGraph.grid(unary, ln.Potts(1.0), (across, down))


def denoising(side: int = 256) -> ln.FactorGraph:
    """Return shaded tiles under noise of 20 grey levels, with a robust smoothness."""
    rng, (rows, columns) = np.random.default_rng(0), np.indices((side, side))
    clean = rng.uniform(30, 170, (8, 8))[rows // 37, columns // 45] + columns / 5
    noisy = clean + rng.normal(0, 20, clean.shape)
    unary = (np.arange(256) - noisy[..., None]) ** 2 / 800
    return ln.FactorGraph.grid(unary, ln.TruncatedQuadratic(0.01, 3.0))


def _describe(result: Any) -> str:
    if result.exact:
        return f"{result.method}, exact"
    if hasattr(result, "converged"):
        return f"{result.method}, {'converged' if result.converged else 'not converged'}"
    return f"{result.method}, {1 - result.lower_bound / result.energy:.2%} above its bound"


def run_example(build: Callable[..., ln.FactorGraph], question: str) -> list[str]:
    """Time building and asking, in a process of its own that has already compiled."""
    for methods in ("auto", "auto"), ("trws", "loopy"):
        getattr(build(3), question)(method=methods[question == "marginals"], max_sweeps=1)
    start = time.perf_counter()
    result = getattr(build(), question)()
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return [
        f"{build.__name__}, `{question}`",
        _describe(result),
        f"{seconds:.1f}",
        f"{peak / 1e3:.0f}",
    ]


def examples() -> Iterator[list[str]]:
    """Run each example alone."""
    for build in pictorial_structure, segmentation, denoising:
        for question in ("map", "marginals")[: 1 if build is denoising else 2]:
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                yield pool.submit(run_example, build, question).result()


def answer_of(path: Path, kind: str) -> Any:
    """Return the numbers in a model's file of answers."""
    return np.array(Path(f"{path}.{kind}").read_text().split()[1:], float)


def competition(folder: Path) -> Iterator[list[str]]:
    """Compare marginals and log Z with the files' answers."""
    segmentation(3).marginals(method="loopy")
    for path in sorted(folder.glob("*.uai")):
        start = time.perf_counter()
        found = ln.read_uai(path).marginals(ln.read_uai_evidence(f"{path}.evid"))
        seconds, ours = time.perf_counter() - start, [[len(p), *p] for p in found.variables]
        log_z_error = abs(found.log_z / math.log(10) - answer_of(path, "PR")[0])
        error = np.abs(np.concatenate(ours) - answer_of(path, "MAR")[1:]).max()
        yield [path.stem, _describe(found), f"{log_z_error:.1e}", f"{error:.1e}", f"{seconds:.1f}"]


def competition_map(folder: Path) -> Iterator[list[str]]:
    """Compare the best labelings with the files', in log10 of the unnormalised probability."""
    segmentation(3).map(method="trws")
    for path in sorted(folder.glob("*.uai")):
        graph, evidence = ln.read_uai(path), ln.read_uai_evidence(f"{path}.evid")
        shipped = graph.energy(answer_of(path, "MAP")[1:].astype(int))
        for method in "auto", "trws":
            start = time.perf_counter()
            found = graph.map(evidence, method=method)
            scores = (
                f"{-e / math.log(10):.4f}" for e in (shipped, found.energy, found.lower_bound)
            )
            seconds = f"{time.perf_counter() - start:.1f}"
            yield [path.stem, found.method, *scores, seconds]


def races(python: str, turns: int = 3) -> Iterator[list[str]]:
    """Take turns with the peers, and check that both sides give the same answer."""
    (unary, across, down), (energies, table) = ising(480, 640), random_grid()

    def cut() -> float:
        return ln.FactorGraph.grid(unary, ln.Potts(1.0), (across, down)).map().energy

    def sweeps() -> float:
        return graph.marginals(method="loopy", max_sweeps=100, tol=0).variables[..., 0].sum()

    graph = ln.FactorGraph.grid(energies, table)
    for name, work, tolerance in ("PyMaxflow", cut, 1e-12), ("PGMax", sweeps, 1e-5):
        ours, theirs = [], []
        for _ in range(turns):
            ours.append(report.median_seconds(work))
            command = [python, "-m", "benchmarks.discrete.peers", name]
            answer, seconds = map(float, subprocess.check_output(command).split())
            np.testing.assert_allclose(work(), answer, rtol=tolerance)
            theirs.append(seconds)
        own, peer = np.median(ours), np.median(theirs)
        yield [name, f"{peer:.3f}", f"{own:.3f}", f"{own / peer:.2f}"]


if __name__ == "__main__":
    parser = report.parser(__doc__)
    parser.add_argument("--peers", help="the Python of the discrete peers' environment")
    parser.add_argument("--parts", nargs="+", default=["examples", "uai", "races"])
    args = parser.parse_args()
    print(report.machine())
    if "examples" in args.parts:
        report.print_table(["example", "method", "seconds", "peak MB"], examples())
    if "uai" in args.parts:
        header = ["model", "method", "error of log10 Z", "largest error of a marginal", "seconds"]
        report.print_table(header, competition(args.data / "uai"))
        header = ["model", "method", "shipped", "ours", "bound", "seconds"]
        report.print_table(header, competition_map(args.data / "uai" / "map"))
    if "races" in args.parts and args.peers:
        report.print_table(["peer", "its seconds", "ours", "ratio"], races(args.peers))
