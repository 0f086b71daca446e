"""Progress bars."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def _someone_watches() -> bool:
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


@contextmanager
def progress(
    verbose: bool | None, total: int, label: str, delay: float = 0.0
) -> Iterator[Callable[[float], object]]:
    """Yield a function that any thread may call to advance a bar.

    With `verbose` None there is a bar only on a terminal or in a notebook. It appears once
    `delay` seconds have passed.
    """
    if not (_someone_watches() if verbose is None else verbose):
        yield lambda done: None
        return
    from tqdm import tqdm

    lock = threading.Lock()
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}"
    with tqdm(total=total, desc=label, delay=delay, bar_format=layout) as bar:

        def advance(done: float) -> None:
            with lock:
                bar.update(min(done, total - bar.n))

        yield advance
