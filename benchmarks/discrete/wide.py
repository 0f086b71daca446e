"""Graphs too wide for a plain junction tree: the UAI 2014 models, a pedigree, and stereo."""

import math
import resource
import subprocess
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from graphlib import TopologicalSorter
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import lightnson as ln
from benchmarks import report
from benchmarks.discrete.graphs import answer_of
from benchmarks.discrete.problems import STEREO_CAP, STEREO_WEIGHT, stereo


def _cost(start: float) -> list[str]:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return [f"{time.perf_counter() - start:.1f}", f"{peak / 1e3:,.0f}"]


def model_row(path: Path, memory: float) -> list[str]:
    """Compare with the file's answer, in log10."""
    warnings.simplefilter("ignore", UserWarning)
    graph, evidence = ln.read_uai(path), ln.read_uai_evidence(f"{path}.evid")
    start = time.perf_counter()
    found: Any
    error = ""
    if Path(f"{path}.MAP").exists():
        found = graph.map(evidence, memory=memory)
        truth = -graph.energy(answer_of(path, "MAP")[1:].astype(int))
        values = truth, -found.energy, -found.energy, -found.lower_bound
    else:
        found = graph.marginals(evidence, memory=memory)
        values = answer_of(path, "PR")[0] * math.log(10), found.log_z, *found.log_z_bounds
        if Path(f"{path}.MAR").exists():
            ours = np.concatenate([[len(p), *p] for p in found.variables])
            error = f"{np.abs(ours - answer_of(path, 'MAR')[1:]).sum() / graph.n_states.sum():.4f}"
    cells = [f"{value / math.log(10):.2f}" for value in values]
    return [
        f"`{path.stem}`",
        found.method,
        *cells[:2],
        " to ".join(cells[2:]),
        error,
        *_cost(start),
    ]


def pedigree_row(path: Path, memory: float) -> list[str]:
    """Observe all the leaves of ten draws from a network, and count the feasible answers."""
    warnings.simplefilter("ignore", UserWarning)
    graph = ln.read_bif(path)
    parents = {v: graph.factor(v)[0][:-1] for v in range(graph.n_factors)}
    leaves = parents.keys() - set().union(*parents.values())
    rng = np.random.default_rng(0)
    n_feasible, n_exact, longest = 0, 0, 0.0
    for _ in range(10):
        drawn: dict[int, int] = {}
        for v in TopologicalSorter(parents).static_order():
            p = np.exp(-graph.factor(v)[1][tuple(drawn[parent] for parent in parents[v])])
            drawn[v] = rng.choice(len(p), p=p / p.sum())
        evidence = {v: drawn[v] for v in leaves}
        start = time.perf_counter()
        best = graph.map(evidence, memory=memory)
        samples = graph.sample(20, evidence, random_state=0, memory=memory)
        longest = max(longest, time.perf_counter() - start)
        n_feasible += all(graph.energy(labels) < math.inf for labels in (best.labels, *samples))
        n_exact += best.exact
    return [f"{memory:g}", str(n_feasible), str(n_exact), f"{longest:.1f}", _cost(0)[1]]


def stereo_row() -> list[str]:
    """Return the energy of the motorcycle's disparities, and what that took."""
    unary, form = stereo(), ln.TruncatedLinear(STEREO_WEIGHT, STEREO_CAP)
    ln.FactorGraph.grid(unary[:4, :4], form).map(method="expansion")  # compiles
    start = time.perf_counter()
    found = ln.FactorGraph.grid(unary, form).map()
    return ["lightnson", f"{found.energy:,.0f}", f"{found.lower_bound:,.0f}", *_cost(start)]


def alone(work: Any, *arguments: Any) -> list[str]:
    """Run in a process of its own, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


if __name__ == "__main__":
    parser = report.parser(__doc__)
    parser.add_argument("--peers", help="the Python of the discrete peers' environment")
    parser.add_argument("--parts", nargs="+", default=["uai", "pedigree", "stereo"])
    parser.add_argument("--memory", nargs="+", type=float, default=[2e9, 2e7])
    args = parser.parse_args()
    print(report.machine())
    paths = sorted((args.data / "uai" / "wide").glob("*.uai"))
    for memory in args.memory if "uai" in args.parts else ():
        header = f"memory={memory:g}", "method", "the file's", "ours", "bounds", "marginals' error"
        report.print_table([*header, "s", "MB"], (alone(model_row, p, memory) for p in paths))
    if "pedigree" in args.parts:
        header = "memory", "feasible of 10", "proved", "longest, s", "MB"
        path = args.data / "bif" / "link.bif.gz"
        report.print_table(header, (alone(pedigree_row, path, memory) for memory in args.memory))
    if "stereo" in args.parts:
        rows = [alone(stereo_row)]
        if args.peers:
            command = [args.peers, "-m", "benchmarks.discrete.peers", "expansion"]
            energy, seconds = map(float, subprocess.check_output(command).split())
            rows.append(["PyMaxflow", f"{energy:,.0f}", "", f"{seconds:.1f}", ""])
        report.print_table(["stereo", "energy", "bound", "s", "MB"], rows)
