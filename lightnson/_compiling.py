"""Fill the cache of compiled kernels, by doing on a small scale what a program will do."""

import warnings
from typing import Any

import numpy as np

from ._crf.crf import CRF
from ._crf.estimator import DiscreteEstimator
from ._estimators.ensemble import Ensemble
from ._estimators.forecasting.forecaster import Forecaster
from ._estimators.nson import NSON
from ._estimators.shell import Shell
from ._head.head import Head
from ._posterior.posterior import Posterior
from ._posterior.queries import Query
from .backends import get_backend


def _ask(posterior: Posterior) -> None:
    """Ask the usual questions."""
    (draw,) = posterior.sample(1, random_state=0)
    first = posterior.output_names[0]
    given = posterior.condition({first: draw[:, 0]})
    for asked in posterior, given:
        asked.mean()
        asked.std()
        asked.interval()
        asked.log_prob(draw)
    for name, output in zip(posterior.output_names, posterior._kinds.outputs, strict=True):
        if output.classes is not None:
            posterior.probabilities(name)


def _for_ensemble(model: Ensemble) -> None:
    backend = get_backend("cpu")
    x = np.zeros((2, len(model.inputs.n_levels)), model.dtype)
    if model.guard:
        x = model.guard.read(backend, x, np.zeros(2))
        for member in model.every_member:  # also those that answer only for unusual rows
            member.theta(backend, x)
    posterior = Posterior(Query.of(model, backend, x, None, 0, False), range(len(model.outputs)))
    _ask(posterior)
    _ask(posterior[0])


def _for_forecasts() -> None:
    """A forecast's nodes are in float64, for real values or for counts."""
    y = np.random.default_rng(0).normal(size=(50, 2))
    for values in y, y.round():
        head = Head(values, graph="chain", dtype="float64", backend="cpu")
        _ask(head.posterior(np.zeros((1, head.n_parameters))))


def _for_labels(hidden: tuple[int, ...] = ()) -> None:
    """The kernels of a discrete model depend on its graph's shape alone."""
    rng = np.random.default_rng(0)
    for graph, shape in ("chain", (4,)), ("grid", (3, 3)):
        x = list(rng.normal(size=(4, *shape, 2)))
        y = [(own[..., 0] > 0).astype(int) for own in x]
        crf = CRF(graph=graph, hidden=hidden, max_iter=2, random_state=0, verbose=False).fit(x, y)
        crf.predict(x)
        crf.predict_marginals(x)
        crf.log_prob(x, y)
    CRF(l1=0.1, max_iter=2, verbose=False).fit([[["a"], ["b"]]], [["A", "B"]])


def _for_fits() -> None:
    """Fit real outputs, and then a count beside one of those."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 2))
    y = x + rng.normal(size=x.shape)
    for values in y, np.column_stack([y[:, 0].round(), y[:, 1]]), y[:, 0]:
        model = NSON(max_epochs=1, backend="cpu", random_state=0, verbose=False).fit(x, values)
        _for_ensemble(model._model)
        model.posterior(x[:1]).mode()


def compile_for(estimator: Any = None) -> None:
    """Compile what a fitted estimator's queries need; or without one, the usual fits too."""
    with warnings.catch_warnings(action="ignore"):  # of the rows that are made up here
        if estimator is None:
            _for_fits()
            _for_forecasts()
            _for_labels()
        elif isinstance(estimator, DiscreteEstimator):
            _for_labels((2,) if getattr(estimator, "hidden", ()) else ())
        elif isinstance(estimator, Forecaster):
            _for_ensemble(estimator._model[0])
            _for_forecasts()
        else:
            _for_ensemble((estimator.nson_ if isinstance(estimator, Shell) else estimator)._model)
