"""Random networks with awkward names, through the files of pgmpy and pyAgrum and back.

Each tool's own marginals are the truth. It exits with 1 if any answer is wrong without a message.
"""

import argparse
import logging
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyagrum as gum
from pgmpy.factors.discrete import TabularCPD
from pgmpy.inference import VariableElimination
from pgmpy.models import DiscreteBayesianNetwork
from pgmpy.readwrite import BIFWriter, UAIReader, UAIWriter

import lightnson as ln
from benchmarks import report

NAMES = "age group", "dose (mg)", "x.1", "Größe", "a-b", "table", "n_2"
STATES = (
    *("very low", "very high", "[1.2_3.4]", "_3.4_5.6]", "(3, 5]", "(5, 9.5]", "[0,1)", "<=50K"),
    *("0", "1", "-2.5", "yes", "n/a", "a;b", "x|y", "10%", "1,5 kg", "http://a.b", "default"),
)
TOLERANCE = 1e-4  # pyAgrum writes six digits


class Network(NamedTuple):
    """Each variable's name, states, parents, and table with its own axis last."""

    names: list[str]
    states: list[list[str]]
    parents: list[list[int]]
    tables: list[np.ndarray]


def random_network(rng: np.random.Generator) -> Network:
    """Return a connected one of five variables, whose parents come in any order."""
    names = rng.permutation(NAMES)[:5].tolist()
    states = [rng.permutation(STATES)[: rng.integers(2, 5)].tolist() for _ in names]
    parents = [rng.permutation(v)[: rng.integers(1, 4)].tolist() for v in range(len(names))]
    tables = [
        rng.dirichlet([0.3] * len(own), [len(states[p]) for p in given])
        for own, given in zip(states, parents, strict=True)
    ]
    return Network(names, states, parents, tables)


def in_pgmpy(net: Network) -> DiscreteBayesianNetwork:
    """Return the network as pgmpy's."""
    names = net.names
    model = DiscreteBayesianNetwork(
        [(names[p], v) for v, own in zip(names, net.parents, strict=True) for p in own]
    )
    states = dict(zip(names, net.states, strict=True))
    for name, parents, table in zip(names, net.parents, net.tables, strict=True):
        *sizes, size = table.shape
        given = [names[p] for p in parents]
        model.add_cpds(TabularCPD(name, size, table.reshape(-1, size).T, given, sizes, states))
    return model


def in_pyagrum(net: Network) -> gum.BayesNet:
    """Return the network as pyAgrum's."""
    model = gum.BayesNet("random")
    for v, (name, states, parents, table) in enumerate(zip(*net, strict=True)):
        model.add(gum.LabelizedVariable(name, name, states))
        for parent in reversed(parents):  # its arrays have the last parent first
            model.addArc(parent, v)
        model.cpt(v).fillWith(table.ravel().tolist())
    return model


def ours(graph: ln.FactorGraph) -> list[np.ndarray]:
    """Return the marginals."""
    return list(graph.marginals().variables)


def trips(net: Network, folder: Path) -> Iterator[tuple[str, Callable[[], list], list]]:
    """Yield a trip's title, what gives its marginals, and the true ones in the same order."""
    bif, uai = folder / "network.bif", folder / "network.uai"
    model = in_pgmpy(net)
    truth = {name: VariableElimination(model).query([name]).values for name in net.names}
    bif.write_text(str(BIFWriter(model)), "utf-8")

    def by_name() -> list:
        found = ln.read_bif(bif).marginals().by_name()
        return [[found[v][s] for s in own] for v, own in zip(net.names, net.states, strict=True)]

    yield "pgmpy writes BIF", by_name, list(truth.values())
    uai.write_text(str(UAIWriter(model)), "utf-8")
    in_file = sorted(truth, key=lambda name: (len(truth[name]), name))
    yield "pgmpy writes UAI", lambda: ours(ln.read_uai(uai)), [truth[name] for name in in_file]

    def posteriors(engine: gum.LazyPropagation) -> list:
        return [engine.posterior(v).toarray() for v in range(len(net.names))]

    network = in_pyagrum(net)
    expected = posteriors(gum.LazyPropagation(network))
    for path, read in (bif, ln.read_bif), (uai, ln.read_uai):
        gum.saveBN(network, str(path), allowModificationWhenSaving=True)
        title = f"pyAgrum writes {path.suffix[1:].upper()}"
        yield title, lambda path=path, read=read: ours(read(path)), expected
    gum.saveMRF(gum.MarkovRandomField.fromBN(network), str(uai))
    yield "pyAgrum writes a field as UAI", lambda: ours(ln.read_uai(uai)), expected

    graph = ln.FactorGraph([len(own) for own in net.states])
    for v, (parents, table) in enumerate(zip(net.parents, net.tables, strict=True)):
        graph.add_factor([*parents, v], -np.log(table))
    ln.write_uai(graph, uai)

    def read_by_pgmpy() -> list:
        engine = VariableElimination(UAIReader(str(uai)).get_model())
        found = [engine.query([f"var_{v}"]).values for v in range(len(net.names))]
        return [each / each.sum() for each in found]

    def read_by_pyagrum() -> list:
        field = gum.loadMRF(str(uai))
        return posteriors(gum.ShaferShenoyMRFInference(field))

    yield "pgmpy reads our UAI", read_by_pgmpy, ours(graph)
    yield "pyAgrum reads our UAI", read_by_pyagrum, ours(graph)


def main() -> None:
    """Print how each kind of trip has ended."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", type=int, default=100)
    warnings.simplefilter("ignore")
    logging.disable()
    outcomes: dict[str, Counter[str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(parser.parse_args().networks):
            net = random_network(np.random.default_rng(seed))
            for title, answer, truth in trips(net, Path(folder)):
                try:
                    pairs = zip(answer(), truth, strict=True)
                    is_right = all(np.allclose(a, b, 0, TOLERANCE) for a, b in pairs)
                    outcome = "right" if is_right else "wrong"
                except ValueError as error:
                    outcome = "refused"
                    print(f"network {seed}, {title}: {error}")
                outcomes.setdefault(title, Counter())[outcome] += 1
    kinds = "right", "refused", "wrong"
    rows = ([title, *(own[kind] for kind in kinds)] for title, own in outcomes.items())
    report.print_table(["trip", *kinds], rows)
    sys.exit(any(own["wrong"] for own in outcomes.values()))


if __name__ == "__main__":
    main()
