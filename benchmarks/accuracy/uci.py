"""Negative log likelihood on the UCI regression sets, over their 20 standard splits."""

import time
from collections.abc import Iterator

import numpy as np

import lightnson as ln
from benchmarks import report


def main() -> None:
    """Print the table."""
    parser = report.parser(__doc__)
    parser.add_argument(
        "--sets", nargs="+", default=["concrete", "energy", "yacht", "kin8nm", "power"]
    )
    args = parser.parse_args()

    def rows() -> Iterator[list[str]]:
        for name in args.sets:
            data = np.load(args.data / "uci" / f"{name}.npz")
            x, y, losses, start = data["x"], data["y"], [], time.perf_counter()
            for train, test in zip(data["train_idx"], data["test_idx"], strict=True):
                model = ln.NSON(
                    output_kinds="real", random_state=0, backend=args.backend, verbose=False
                )
                losses.append(-model.fit(x[train], y[train]).score(x[test], y[test]))
            error = np.std(losses, ddof=1) / np.sqrt(len(losses))
            seconds = (time.perf_counter() - start) / len(losses)
            yield [name, f"{np.mean(losses):.3f} ± {error:.3f}", f"{seconds:.0f}"]

    report.print_table(["set", "negative log likelihood", "seconds a fit"], rows())


if __name__ == "__main__":
    main()
