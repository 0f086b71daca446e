"""Predict whole distributions over structured outputs, with no deep-learning framework."""

from . import plot
from ._crf.estimator import CRF
from ._discrete.forms import Potts, Spring, TruncatedLinear, TruncatedQuadratic
from ._discrete.graph import FactorGraph
from ._discrete.results import Labeling, Marginals
from ._discrete.uai import read_uai, read_uai_evidence, write_uai
from ._estimator import NSON
from ._graph import Graph
from ._loading import load
from ._mixture import KernelMixture, MixtureGradient
from ._posterior.posterior import Posterior
from ._structure import learn_graph
from ._version import __version__

__all__ = [
    "CRF",
    "NSON",
    "FactorGraph",
    "Graph",
    "KernelMixture",
    "Labeling",
    "Marginals",
    "MixtureGradient",
    "Posterior",
    "Potts",
    "Spring",
    "TruncatedLinear",
    "TruncatedQuadratic",
    "__version__",
    "learn_graph",
    "load",
    "plot",
    "read_uai",
    "read_uai_evidence",
    "write_uai",
]
