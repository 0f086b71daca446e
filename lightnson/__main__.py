"""Print the versions in use, and the backends that work here."""

import argparse
import platform
import sys
from importlib.metadata import version

from . import _selfcheck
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


def main() -> None:
    """Print the report. The exit status is 1 if the backend that was asked for fails."""
    parser = argparse.ArgumentParser(prog="python -m lightnson", description=__doc__)
    parser.add_argument("--backend", choices=NAMES, help="check this backend, and time it")
    chosen = parser.parse_args().backend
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
