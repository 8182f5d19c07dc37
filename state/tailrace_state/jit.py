"""Compile kernels with Numba, and keep the compiled code on disk.

Invariant: code loaded from the cache was compiled from today's source of the kernel and of all
that it calls, even when several processes fill the cache at once.
"""

import fcntl
import functools
import logging
import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, cast

import numba
import numpy as np
import xxhash
from numba.core.caching import CompileResultCacheImpl, FunctionCache, InTreeCacheLocator
from numba.core.runtime import rtsys
from numpy.typing import NDArray

from tailrace_state.folder_lock import locked

Array = NDArray[Any]


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` at its first call. It runs without the GIL and checks no bounds."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    try:
        compiled._cache = _KernelCache(function)
    except RuntimeError:
        compiled._cache = _InstalledCache(function)
    return cast(Function, compiled)


def cached_signatures(function: Any) -> set[tuple[Any, ...]]:
    """The argument types for which a kernel's file, as it is now, has been compiled."""
    return {tuple(key[0]) for key in function._cache._cache_file._load_index()}


def plain(array: Array, dtype: Any = None) -> Array:
    """`array` in the one form that kernels are compiled for: contiguous and marked writable.

    Polars and Arrow hand out read-only arrays, for which Numba would compile a second copy of
    each kernel. The result may share their memory, so it must only be read.
    """
    array = np.ascontiguousarray(array, dtype)
    if array.flags.writeable:
        return array
    interface = array.__array_interface__
    interface["data"] = (interface["data"][0], False)
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache watches only the kernel's own file, and lets two writers take one name."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        sources = sorted(_dependencies(self._py_func, set()))
        return (*super()._index_key(signature, codegen), *sources)

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first load all that it needs to compile, which takes longer than the loading.
        rtsys.initialize(context)
        installed = _InstalledCache(self._py_func)
        return self._load(signature, context) or installed._load(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        os.makedirs(self.cache_path, exist_ok=True)
        with locked(self.cache_path):
            super().save_overload(signature, compiled)

    def _load(self, signature: Any, context: Any) -> Any:
        with suppress(FileNotFoundError, PermissionError), locked(self.cache_path, fcntl.LOCK_SH):
            return self._load_overload(signature, context)


class _InstalledLocator(InTreeCacheLocator):  # type: ignore[misc]
    def ensure_cache_path(self) -> None:
        """Numba would pass over a folder that it cannot write, whatever is compiled there."""


class _InstalledCacheImpl(CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_InstalledLocator,)


class _InstalledCache(_KernelCache):
    """What was compiled beside the source, as in an image. It is only ever read."""

    _impl_class = _InstalledCacheImpl

    def save_overload(self, signature: Any, compiled: Any) -> None:
        _warn_of_no_cache()


def _dependencies(function: Any, seen: set[Any]) -> set[str]:
    """Digests of the files of all that `function` calls, and of the constants that they use."""
    seen.add(function)
    digests = {_digest(function.__code__.co_filename)}
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        callee = getattr(value, "__wrapped__", None)
        if hasattr(callee, "__code__") and callee not in seen:
            digests |= _dependencies(callee, seen)
        elif isinstance(value, int | float | bytes | np.generic | np.ndarray):
            digests.add(name + xxhash.xxh3_64_hexdigest(pickle.dumps(value)))
    return digests


@functools.cache
def _digest(path: str) -> str:
    with open(path, "rb") as source:
        return xxhash.xxh3_64_hexdigest(source.read())


@functools.cache
def _warn_of_no_cache() -> None:
    logging.getLogger(__name__).warning(
        "Neither the installation nor the home folder is writable, so every start compiles "
        "Tailrace's kernels again. Set NUMBA_CACHE_DIR to a writable folder."
    )
