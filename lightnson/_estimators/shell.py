"""What the classifier and the imputer share: each is a shell round one `NSON`."""

from collections.abc import Mapping
from typing import Any

from lightnson._files.saving import Saved
from lightnson.backends.arrays import Array

from .nson import NSON

_WITHOUT_REFIT = "backend", "n_threads", "verbose"


class Shell(Saved):
    """An estimator whose constructor takes some of `NSON`'s arguments, and passes them on."""

    _model: NSON

    @property
    def nson_(self) -> NSON:
        """The fitted `NSON`, which answers all the other questions."""
        model: NSON = self._fitted()
        return model.set_params(**{name: getattr(self, name) for name in _WITHOUT_REFIT})

    def _passed_on(self) -> dict[str, Any]:
        """Return those of its arguments that are `NSON`'s."""
        return {name: v for name, v in self.get_params().items() if name in NSON._defaults()}

    def _pack(self) -> tuple[dict[str, Any], dict[str, Array]]:
        return self._model._pack()

    def _unpacked(self, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> NSON:
        model = NSON(**self._passed_on())
        model._unpack(header, arrays)
        return model
