"""The cache of compiled kernels. Whatever goes wrong with it costs only time."""

import contextlib
import hashlib
from collections.abc import Callable
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile


class _Entries(IndexDataCacheFile):  # type: ignore[misc]
    """Each entry has a file that is named after its key, and that holds the key too.

    Numba would number the files in a shared index, which two processes at once can get wrong.
    """

    def _name_for(self, key: Any) -> str:
        signature, *machine_and_code = key
        text = repr([numba.__version__, [*map(str, signature)], machine_and_code])
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        return f"{self._index_name.removesuffix('.nbi')}.{digest}.nbc"

    def load(self, key: Any) -> Any:
        own_key, entry = self._load_data(self._name_for(key))
        return entry if own_key == key else None

    def save(self, key: Any, entry: Any) -> None:
        self._save_data(self._name_for(key), (key, entry))


class KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache, for a disk that may be full, unreadable, shared or damaged."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _Entries(self._cache_path, self._impl.filename_base, None)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return a compiled kernel, or None to have it compiled again."""
        with contextlib.suppress(Exception):  # a damaged pickle can raise anything
            return super().load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Keep a compiled kernel, if that can be done."""
        with contextlib.suppress(OSError):
            super().save_overload(signature, compiled)
