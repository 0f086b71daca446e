"""scikit-learn's conventions, without depending on it."""

import inspect
import sys
from functools import cache
from typing import Any, Self


class NotFittedError(ValueError, AttributeError):
    """The model was asked something before `fit`."""

    def __reduce__(self) -> Any:
        return not_fitted, self.args


@cache
def _joint_error_class(theirs: type[Exception]) -> type[Exception]:
    """Return a class that derives from both our error and scikit-learn's."""
    return type("NotFittedError", (NotFittedError, theirs), {"__module__": __name__})


def not_fitted(message: str) -> Exception:
    """Return the error, which is also scikit-learn's own wherever that is loaded."""
    exceptions = sys.modules.get("sklearn.exceptions")
    kind = _joint_error_class(exceptions.NotFittedError) if exceptions else NotFittedError
    return kind(message)


class Estimator:
    """Keeps its constructor's arguments, unchanged and unchecked, as attributes."""

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        return {name: p.default for name, p in inspect.signature(cls).parameters.items()}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return {name: getattr(self, name) for name in self._defaults()}

    def set_params(self, **params: Any) -> Self:
        """Change constructor arguments. `n_threads`, and an NSON's `backend`, need no refit."""
        known = self._defaults()
        if unknown := [name for name in params if name not in known]:
            raise ValueError(
                f"{type(self).__name__} has no parameter {unknown[0]!r}; it has {', '.join(known)}"
            )
        vars(self).update(params)
        return self

    def __repr__(self) -> str:
        shown = {name: repr(value) for name, value in self.get_params().items()}
        changed = [name for name, value in self._defaults().items() if shown[name] != repr(value)]
        arguments = ", ".join(f"{name}={shown[name]}" for name in changed)
        return f"{type(self).__name__}({arguments})"
