"""Predict whole distributions over structured outputs, with no deep-learning framework."""

from ._discrete.forms import Potts, Spring, TruncatedLinear, TruncatedQuadratic
from ._discrete.graph import FactorGraph
from ._discrete.uai import read_uai, read_uai_evidence, write_uai
from ._estimator import NSON, load
from ._graph import Graph
from ._mixture import KernelMixture
from ._posterior.posterior import Posterior
from ._structure import learn_graph
from ._version import __version__

__all__ = [
    "NSON",
    "FactorGraph",
    "Graph",
    "KernelMixture",
    "Posterior",
    "Potts",
    "Spring",
    "TruncatedLinear",
    "TruncatedQuadratic",
    "__version__",
    "learn_graph",
    "load",
    "read_uai",
    "read_uai_evidence",
    "write_uai",
]
