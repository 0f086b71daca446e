"""Predict whole distributions over structured outputs, with no deep-learning framework."""

from ._estimator import NSON, load
from ._graph import Graph
from ._mixture import KernelMixture
from ._posterior.posterior import Posterior
from ._structure import learn_graph
from ._version import __version__

__all__ = ["NSON", "Graph", "KernelMixture", "Posterior", "__version__", "learn_graph", "load"]
