"""CRFs on handwritten words, tables of labels and horses, with a race against CRFsuite."""

import subprocess
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage
from scipy.io import arff

import lightnson as ln
from benchmarks import report
from benchmarks.discrete.problems import words


def letters(data: Path) -> Iterator[list[str]]:
    """Train on one fold or on nine, and test on the rest."""
    one, nine = [1], range(1, 10)
    for folds, settings in [
        (one, {}),
        (nine, {}),
        (one, {"objective": "max_margin"}),
        (one, {"n_latent": 2}),
        (nine, {"n_latent": 2}),
        (nine, {"hidden": (128,)}),
    ]:
        train, start = words(data, folds), time.perf_counter()
        crf = ln.CRF(random_state=0, **settings).fit(*train)
        seconds, test = time.perf_counter() - start, words(data, set(range(10)) - set(folds))
        figures = f"{crf.objective_:.2f}", f"{crf.score(*test):.4f}", f"{seconds:.1f}"
        yield ["1" if folds is one else "1 to 9", f"`{crf}`", *figures]


def race(data: Path, python: str) -> Iterator[list[str]]:
    """Time the shortest fit that reaches the objective at which CRFsuite stops."""
    command = [python, "-m", "benchmarks.discrete.peers", "CRFsuite", data]
    (x, y), (target, theirs) = (
        words(data, range(1, 10)),
        map(float, subprocess.check_output(command).split()),
    )
    needed = 1 + np.flatnonzero(np.array(ln.CRF().fit(x, y).history_) <= target)[0]
    for n_threads in None, 1:
        start = time.perf_counter()
        ln.CRF(max_iter=needed, n_threads=n_threads).fit(x, y)
        own = time.perf_counter() - start
        yield [
            f"{target:.2f}",
            f"{theirs:.1f}",
            n_threads or "all",
            needed,
            f"{own:.1f}",
            f"{theirs / own:.1f}×",
        ]


def several_labels(data: Path) -> Iterator[list[str]]:
    """Yield the share of test rows that are entirely right, and the seconds of the fit."""
    for name, n_labels in ("emotions", 6), ("yeast", 14):
        train, test = (
            np.array(arff.loadarff(data / "labels" / f"{name}-{part}.arff")[0].tolist(), float)
            for part in ("train", "test")
        )
        row = [f"`{name}`"]
        for graph in [], "tree", "complete":
            start = time.perf_counter()
            crf = ln.CRF(graph=graph).fit(train[:, :-n_labels], train[:, -n_labels:])
            seconds = time.perf_counter() - start
            right = (crf.predict(test[:, :-n_labels]) == test[:, -n_labels:]).all(axis=1)
            row.append(f"{right.mean():.3f} ({seconds:.1f} s)")
        yield row


def _pixel_features(image: Any) -> Any:
    """Return colour, its blur, and position, with all their products."""
    colour = image / 255 - image.mean(axis=(0, 1)) / 255
    place = np.stack(np.meshgrid(*(np.linspace(-1, 1, n) for n in image.shape[:2])), axis=-1)
    plain = np.concatenate([colour, ndimage.gaussian_filter(colour, (2, 2, 0)), place], axis=-1)
    rows, columns = np.triu_indices(plain.shape[-1])
    return np.concatenate([plain, plain[..., rows] * plain[..., columns]], axis=-1)


def _similarity(image: Any) -> tuple[Any, ...]:
    steps = (np.diff(image / 255, axis=axis) for axis in (1, 0))
    return tuple(np.exp(-10 * np.linalg.norm(step, axis=-1)) for step in steps)


def horses(data: Path) -> Iterator[list[str]]:
    """Compare the same features without edges, with them, and with their contrast too."""
    file = dict(np.load(data / "horses.npz"))
    x, y, test = (
        np.array([_pixel_features(image) for image in file["x"]]),
        file["y"],
        file["is_test"],
    )
    contrast = [[_similarity(image) for image in file["x"][rows]] for rows in (~test, test)]
    for name, graph, shape, (train_edges, test_edges) in [
        ("no edges", [], (-1,), (None, None)),
        ("grid", "grid", y.shape[1:], (None, None)),
        ("grid with contrast", "grid", y.shape[1:], contrast),
    ]:
        features, labels, row = (
            x.reshape(len(x), *shape, x.shape[-1]),
            y.reshape(len(y), *shape),
            [name],
        )
        for objective in "likelihood", "max_margin":
            crf, start = (
                ln.CRF(graph=graph, objective=objective, random_state=0),
                time.perf_counter(),
            )
            crf.fit(features[~test], labels[~test], edge_features=train_edges)
            seconds = time.perf_counter() - start
            accuracy = crf.score(features[test], labels[test], edge_features=test_edges)
            row.append(f"{accuracy:.4f} ({seconds:.0f} s)")
        yield row


if __name__ == "__main__":
    parser = report.parser(__doc__)
    parser.add_argument("--peers", help="the Python of the discrete peers' environment")
    parser.add_argument("--parts", nargs="+", default=["letters", "race", "labels", "horses"])
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "L-BFGS has not converged")  # the race stops it early
    for settings in {}, {"hidden": (2,), "objective": "max_margin", "max_iter": 1}:
        ln.CRF(**settings).fit([np.eye(2)], [[0, 1]])  # compiles
    print(report.machine())
    if "letters" in args.parts:
        report.print_table(
            ["folds", "model", "objective", "accuracy", "seconds"], letters(args.data)
        )
    if "race" in args.parts and args.peers:
        header = ["objective", "CRFsuite, s", "our threads", "iterations", "seconds", "faster"]
        report.print_table(header, race(args.data, args.peers))
    if "labels" in args.parts:
        header = ["rows entirely right", "no edges", '`"tree"`', '`"complete"`']
        report.print_table(header, several_labels(args.data))
    if "horses" in args.parts:
        report.print_table(["horses", "likelihood", "max_margin"], horses(args.data))
