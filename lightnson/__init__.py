"""Predict whole distributions over structured outputs, with no deep-learning framework."""

from . import nn, plot
from ._crf.crf import CRF
from ._crf.loglinear import LogLinear
from ._crf.loglinear_graph import FeatureGraph
from ._estimators.classifier import NSONClassifier
from ._estimators.forecasting.forecast import Forecast
from ._estimators.forecasting.forecaster import Forecaster
from ._estimators.imputer import NSONImputer
from ._estimators.nson import NSON
from ._factor_graphs.bif import read_bif
from ._factor_graphs.factors import Potts, Spring, TruncatedLinear, TruncatedQuadratic
from ._factor_graphs.graph import FactorGraph
from ._factor_graphs.results import Labeling, Marginals
from ._factor_graphs.uai import read_uai, read_uai_evidence, write_uai
from ._files import old_pickles as _old_pickles
from ._graphs.chow_liu import learn_graph
from ._graphs.graph import Graph
from ._graphs.mixture import KernelMixture, MixtureGradient
from ._head.head import Head
from ._loading import load
from ._posterior.posterior import Posterior
from ._tables.between import Between
from ._tables.grid import Grid
from ._tables.windows import windows
from ._version import __version__

__all__ = [
    "CRF",
    "NSON",
    "Between",
    "FactorGraph",
    "FeatureGraph",
    "Forecast",
    "Forecaster",
    "Graph",
    "Grid",
    "Head",
    "KernelMixture",
    "Labeling",
    "LogLinear",
    "Marginals",
    "MixtureGradient",
    "NSONClassifier",
    "NSONImputer",
    "Posterior",
    "Potts",
    "Spring",
    "TruncatedLinear",
    "TruncatedQuadratic",
    "__version__",
    "learn_graph",
    "load",
    "nn",
    "plot",
    "read_bif",
    "read_uai",
    "read_uai_evidence",
    "windows",
    "write_uai",
]

# Pickles name a class or a function by its module. This one stays, wherever the code moves.
for _name in __all__:
    if callable(globals()[_name]):
        globals()[_name].__module__ = __name__
_old_pickles.register_old_paths()
