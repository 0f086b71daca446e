"""`load`."""

import os
from typing import Any

from ._base import checks
from ._crf.crf import CRF
from ._crf.loglinear import LogLinear
from ._estimators.classifier import NSONClassifier
from ._estimators.forecasting.forecaster import Forecaster
from ._estimators.imputer import NSONImputer
from ._estimators.nson import NSON
from ._files import archive
from ._files.archive import FilePath
from ._files.saving import unpack_setting
from ._files.upgrade import upgrade
from .backends import get_backend

_WITH_BACKENDS = NSON, NSONClassifier, NSONImputer, Forecaster
_KINDS: dict[str, Any] = {kind._KIND: kind for kind in (*_WITH_BACKENDS, CRF, LogLinear)}
_FROM_DAMAGE = ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError


def load(path: FilePath, *, backend: str | None = None) -> Any:
    """Read the estimator that `save` wrote. No code in the file is run.

    It will run on this backend. A `CRF` and a `LogLinear` refuse all but the CPU.
    """
    if backend is not None:
        get_backend(backend)
    try:
        header, arrays = upgrade(*archive.read(path))
        kind = _KINDS[checks.choice("its kind", header["kind"], _KINDS)]
        estimator = kind(**{name: unpack_setting(v) for name, v in header["params"].items()})
        estimator._unpack(header, arrays)
        if kind in _WITH_BACKENDS:
            estimator.backend = backend
        elif backend not in (None, "cpu"):
            raise ValueError(
                f"it holds a {kind._KIND}, which runs on the CPU and not on {backend!r}"
            )
    except _FROM_DAMAGE as error:
        cause = error if type(error) is ValueError else f"it is damaged ({error!r})"
        raise ValueError(f"cannot load {os.fspath(path)!r}: {cause}") from error
    return estimator
