"""``python -m lightnson``: print the versions in use, and the backends that work here."""

import argparse
import platform
from importlib.metadata import version

from ._version import __version__
from .backends import NAMES, get_backend


def main() -> None:
    """Print the report."""
    argparse.ArgumentParser(prog="python -m lightnson", description=__doc__).parse_args()
    print(f"lightnson {__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(", ".join(f"{name} {version(name)}" for name in ("numpy", "scipy", "numba")))
    for name in NAMES:
        try:
            print(f"backend {name!r}: usable, {get_backend(name).n_threads} threads")
        except ImportError as error:
            print(f"backend {name!r}: not usable: {error}")


if __name__ == "__main__":
    main()
