"""Find a working CuPy, compile the .cu files, and launch their kernels."""

import importlib
import os
import threading
from functools import cache
from pathlib import Path
from typing import Any

from lightnson.backends import curves, domains, families, layout, protocol

OPTIONS = ("--std=c++17",)
BLOCK = 128
MOST_THREADS = 1 << 18  # enough to fill the largest cards; beyond it, threads loop

_FILES = (
    "functions.cu",
    "domains.cu",
    "node.cu",
    "density.cu",
    "gradient.cu",
    "conditional.cu",
    "curves.cu",
    "network.cu",
    "periodic.cu",
    "convolution.cu",
    "feed.cu",
)
_CONSTANTS = {
    curves: "CENTRE SCALE LOWEST HIGHEST N_KNOTS KNOTS",
    families: "GAUSSIAN STUDENT_T LAPLACE NARROW_SINGLE NARROW_DOUBLE",
    domains: "PLAIN CIRCLE CLASSES KIND FIRST_NUMBER COUNT WHOLE OTHER_CLASS INSET",
    layout: "LOG_LIMIT FARTHEST FIRST_DIM FIRST_OWN FIRST_ROW N_KERNELS "
    "OUTPUT FIRST_LINK FRAME ROW VIEW",
    protocol: "BETA1 BETA2 EPSILON N_WAVES N_MIXED",
}
_RECORDS = protocol.Step, protocol.Draw  # kernels read these from arrays, as in STEP_RATE
_INSTALL = (
    "install the extra for the CUDA version that nvidia-smi shows, with pip install '.[cuda13]' "
    "or '.[cuda12]' in lightnson's folder, and keep only one CuPy package. A card below compute "
    "capability 7.5, such as a V100 or a GTX 10xx, needs '.[cuda12]' whatever nvidia-smi shows. "
    "Or use backend='cpu'"
)


def source(dtype: str) -> str:
    """Return all the kernels for one float type. They include no header."""
    lines = [f"typedef {'float' if dtype == 'float32' else 'double'} real;"]
    for module, names in _CONSTANTS.items():
        lines += [f"constexpr auto {name} = {getattr(module, name)!r};" for name in names.split()]
    for record in _RECORDS:
        places = [f"{record.__name__}_{field}".upper() for field in (*record._fields, "size")]
        lines.append(f"enum {{ {', '.join(places)} }};")
    for name in _FILES:
        lines += [f'#line 1 "{name}"', Path(__file__).with_name(name).read_text(encoding="ascii")]
    return "\n".join(lines)


def load_cupy() -> Any:
    """Return CuPy once it has computed something on a device, or raise with the remedy."""
    try:
        cupy = importlib.import_module("cupy")
    except Exception as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        state = "is not installed" if absent else f"fails to import ({error})"
        raise ImportError(f"backend='gpu' needs CuPy, which {state}; {_INSTALL}") from error
    if _try_out(cupy) != os.getpid():
        raise RuntimeError(
            "backend='gpu' cannot be used in a process that was forked after CUDA had started; "
            "start workers with mp_context=multiprocessing.get_context('spawn')"
        )
    return cupy


@cache
def _try_out(cupy: Any) -> int:
    """Return the process in which CUDA was started."""
    try:
        problem = "" if cupy.cuda.runtime.getDeviceCount() else "no device is visible"
    except Exception as error:
        problem = str(error)
    if problem:
        raise RuntimeError(
            f"backend='gpu' found no usable NVIDIA GPU ({problem}); check that nvidia-smi lists "
            "one, that its CUDA version is no older than CuPy's, and that CUDA_VISIBLE_DEVICES "
            "does not hide it; or use backend='cpu'"
        )
    try:  # CuPy loads its compiler, its headers and cuBLAS only when they are first needed
        square = cupy.full((2, 2), 0, "float32")
        cupy.dot(square, square).sum().get()
    except Exception as error:
        raise RuntimeError(
            f"backend='gpu' needs CuPy, which cannot compute here ({error}); {_INSTALL}"
        ) from error
    return os.getpid()


_compiling = threading.Lock()  # or members that start together would each compile the module


@cache
def _module(cupy: Any, dtype: str) -> Any:
    return cupy.RawModule(code=source(dtype), options=OPTIONS)


@cache
def _kernel(cupy: Any, dtype: str, name: str, device: int) -> Any:
    with _compiling:
        return _module(cupy, dtype).get_function(name)


def thread_count(work: int) -> int:
    """Return how many threads `launch` starts for this many items."""
    return -(-min(work, MOST_THREADS) // BLOCK) * BLOCK


def launch(cupy: Any, name: str, dtype: Any, work: int, *arguments: Any) -> None:
    """Start a kernel for so many items of work, on the current stream.

    Arrays must be in C order. None is passed as a null pointer, and an int with 64 bits.
    """
    if not all(part.flags.c_contiguous for part in arguments if isinstance(part, cupy.ndarray)):
        raise ValueError(
            f"the kernel {name} would misread a strided array, or one in Fortran order"
        )
    if work:
        kernel = _kernel(cupy, dtype.name, name, cupy.cuda.runtime.getDevice())
        kernel((thread_count(work) // BLOCK,), (BLOCK,), arguments)
