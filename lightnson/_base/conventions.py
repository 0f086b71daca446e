"""scikit-learn's conventions and its metadata routing, without depending on it."""

import inspect
import sys
from functools import cache
from typing import Any, ClassVar, Self

_ROUTED_METHODS = "fit", "predict", "score"
_CLONED = "_requests", "_sklearn_output_config"  # what is set beside the constructor's arguments
# As scikit-learn's own splitters ask for groups unless told not to, so does the split inside a fit.
_DEFAULT_REQUESTS = {"groups": True}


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


class Routed(Estimator):
    """An estimator to which a pipeline or a search can pass its methods' further arguments."""

    # By method and argument. They are plain data, so that a pickle does not need scikit-learn.
    _requests: dict[str, dict[str, bool | str | None]]
    _UNASKED_BY_FIT: ClassVar[tuple[str, ...]] = ()  # arguments that it declines unless told to

    def set_fit_request(self, **requests: bool | str | None) -> Self:
        """Say which arguments of `fit` scikit-learn's metadata routing is to pass on.

        Each is True, False, the name under which the router is given it, or None for an error.
        """
        return self._request("fit", requests)

    def set_score_request(self, **requests: bool | str | None) -> Self:
        """Do as `set_fit_request` does, for `score`."""
        return self._request("score", requests)

    def get_metadata_routing(self) -> Any:
        """Return the requests, as scikit-learn's `MetadataRequest`."""
        from sklearn.utils.metadata_routing import MetadataRequest

        routing = MetadataRequest(owner=type(self).__name__)
        for method in _ROUTED_METHODS:
            for name, alias in self._requests_of(method).items():
                getattr(routing, method).add_request(param=name, alias=alias)
        return routing

    def __sklearn_clone__(self) -> Self:
        from sklearn.base import clone

        params = {name: clone(value, safe=False) for name, value in self.get_params().items()}
        twin = type(self)(**params)
        vars(twin).update({name: vars(self)[name] for name in _CLONED if name in vars(self)})
        return twin

    def _requests_of(self, method: str) -> dict[str, bool | str | None]:
        """Return the request for each of a method's arguments, apart from the data."""
        if not hasattr(self, method):
            return {}
        parameters = inspect.signature(getattr(self, method)).parameters.values()
        named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        declined = dict.fromkeys(self._UNASKED_BY_FIT if method == "fit" else (), False)
        chosen = _DEFAULT_REQUESTS | declined | getattr(self, "_requests", {}).get(method, {})
        return {name: chosen.get(name) for name in named if name not in ("X", "y", "table")}

    def _request(self, method: str, requests: dict[str, bool | str | None]) -> Self:
        from sklearn import get_config
        from sklearn.utils.metadata_routing import UNCHANGED

        if not get_config()["enable_metadata_routing"]:
            raise RuntimeError(
                f"set_{method}_request needs sklearn.set_config(enable_metadata_routing=True)"
            )
        chosen = self._requests_of(method)
        for name, alias in requests.items():
            if name not in chosen:
                raise TypeError(f"{method} has no argument {name!r}; it has {', '.join(chosen)}")
            if alias is not UNCHANGED:
                # scikit-learn checks the value.
                getattr(self.get_metadata_routing(), method).add_request(param=name, alias=alias)
                chosen[name] = alias
        self._requests = getattr(self, "_requests", {}) | {method: chosen}  # clones share the old
        return self
