"""How kernels are compiled and cached."""

import contextlib
import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

F = TypeVar("F", bound=Callable[..., Any])

# No fast-math beyond fused multiply-add: NaN marks missing values, infinity forbids, and
# `exp` depends on the order of its operations.
_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy", "no_cfunc_wrapper": True}


@cache
def _digest(folder: Path) -> str:
    """Hash all that a folder's kernels depend on and Numba's own cache key leaves out."""
    here = Path(__file__).parent
    sources = sorted({path for part in (folder, here, here.parent) for path in part.glob("*.py")})
    digest = hashlib.sha256(str(numba.config.BOUNDSCHECK).encode())
    for source in sources:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


# Numba would compile a helper anew for the literal True, for False, for 0, and for a variable.
ZERO = cast(int, np.int64(0))
YES = cast(bool, np.True_)
NO = cast(bool, np.False_)


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache, for a disk that may be full or unreadable. That costs only time."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(OSError):
            return super().load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, compiled)


class _HelperLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Code that only other compiled code calls.

    Numba would optimise it and make machine code of it, and do so again in every caller up to the
    kernel. Here that is left to the kernel alone, which halves the time to compile.
    """

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()  # what callers link
        for module, linkage in (
            (self._shared_module, "linkonce_odr"),
            (self._final_module, "available_externally"),  # which yields no machine code
        ):
            for function in module.functions:
                if not function.is_declaration and function.linkage.name != "internal":
                    function.linkage = linkage


class _HelperCompiler(Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _HelperLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


HELPER_OPTIONS = {"no_cpython_wrapper": True, "pipeline_class": _HelperCompiler, **_OPTIONS}


def kernel(function: F) -> F:
    """Compile an entry point on first use. It releases the GIL, and is cached if it can be."""
    digest = _digest(Path(inspect.getfile(function)).parent)
    function.__qualname__ += f"_{digest}"  # Numba names the cache files after this
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # no directory can be written
        dispatcher._cache = _OptionalCache(function)  # as cache=True sets Numba's own
    return cast(F, dispatcher)


def inline(function: F) -> F:
    """Compile a helper of kernels. It counts no references, so it must not allocate."""
    return cast(F, numba.njit(forceinline=True, _nrt=False, **HELPER_OPTIONS)(function))


def subroutine(function: F) -> F:
    """Compile a helper that is too large to repeat in each caller. It must not allocate."""
    return cast(F, numba.njit(_nrt=False, **HELPER_OPTIONS)(function))


def allocating(function: F) -> F:
    """Compile a helper of kernels that returns new memory."""
    return cast(F, numba.njit(**HELPER_OPTIONS)(function))
