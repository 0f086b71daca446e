"""Print the versions in use and the backends that work here, or compile ahead of time."""

import argparse
import platform
import sys
import time
from importlib.metadata import version

from . import _selfcheck
from ._compiling import compile_for
from ._loading import load
from ._version import __version__
from .backends import NAMES, get_backend
from .backends.protocol import Backend


def _check(backend: Backend) -> bool:
    """Print how a backend compares with the reference and with the CPU. Return if it passed."""
    passed = []
    for dtype, tolerance in _selfcheck.TOLERANCE.items():
        for operation, error in _selfcheck.errors(backend, dtype).items():
            passed.append(error <= tolerance)
            print(f"{dtype} {operation:<22} error {error:.0e}  {'ok' if passed[-1] else 'WRONG'}")
    scores = []
    for name, score, seconds in _selfcheck.fits(sorted({"cpu", backend.name})):
        print(f"a small fit on {name!r}: {seconds:.2f} s, held-out log density {score:.3f}")
        scores.append(score)
    return all(passed) and abs(scores[0] - scores[-1]) <= _selfcheck.SCORE_TOLERANCE


def _compile(paths: list[str]) -> None:
    """Compile for some model files, or for none. It is an error if nothing can be kept."""
    from .backends.cpu.jit import cache_folder

    start = time.perf_counter()
    try:
        folder = cache_folder()
        estimators = [load(path) for path in paths]
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    for estimator in estimators or [None]:
        compile_for(estimator)
    print(f"compiled in {time.perf_counter() - start:.0f} s; the cache is at {folder}")


def main() -> None:
    """Print the report. The exit status is 1 if the backend that was asked for fails."""
    parser = argparse.ArgumentParser(prog="python -m lightnson", description=__doc__)
    parser.add_argument("--backend", choices=NAMES, help="check this backend, and time it")
    parser.add_argument(
        "--compile",
        nargs="*",
        metavar="MODEL",
        help="fill the cache of kernels: for these model files, or else for the usual work",
    )
    arguments = parser.parse_args()
    if arguments.compile is not None:
        _compile(arguments.compile)
        return
    chosen = arguments.backend
    print(f"lightnson {__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(", ".join(f"{name} {version(name)}" for name in ("numpy", "scipy", "numba")))
    usable = {}
    for name in [chosen] if chosen else NAMES:
        try:
            usable[name] = get_backend(name)
            print(f"backend {name!r}: usable, threads: {usable[name].n_threads}")
        except (ImportError, RuntimeError) as error:
            print(f"backend {name!r}: not usable: {error}")
    if chosen and not (usable and _check(usable[chosen])):
        sys.exit(f"backend {chosen!r} failed its check")


if __name__ == "__main__":
    main()
