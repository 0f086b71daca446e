"""The `patches` task: recover a 10×10 grey patch of a photograph from a corrupted copy.

The photographs ship in scikit-image. The order in which random numbers are drawn is part of the
task's definition: another order gives other patches, to which the stored results do not apply.
"""

import itertools

import numpy as np
from numpy.typing import NDArray

SIDE = 10
GREY_LEVELS = 256
NOISE_DEVIATION = 0.1
SHARE_OF_LOST_PIXELS = 0.3  # these turn black or white, and so say nothing of the clean patch

TRAINING_PHOTOGRAPHS = ("astronaut", "chelsea", "rocket", "coins", "brick", "gravel")
TRAINING_ROWS = 30_000
TEST_PHOTOGRAPHS = ("camera", "coffee")
TEST_ROWS = 4_000

Patches = NDArray[np.float32]


def _all_windows(photograph: str) -> NDArray[np.float64]:
    """Return the grey levels of every patch of a photograph, (top, left, SIDE, SIDE)."""
    import skimage  # no other task needs it

    image = getattr(skimage.data, photograph)()
    if image.ndim == 3:
        image = np.round((GREY_LEVELS - 1) * skimage.color.rgb2gray(image))
    return np.lib.stride_tricks.sliding_window_view(image, (SIDE, SIDE))


def _clean_patches(
    photographs: tuple[str, ...], n_rows: int, rng: np.random.Generator
) -> NDArray[np.float64]:
    """Cut patches from the photographs in turn, and spread each grey level over its step."""
    levels = []
    for windows in itertools.islice(itertools.cycle(map(_all_windows, photographs)), n_rows):
        top = rng.integers(windows.shape[0])
        left = rng.integers(windows.shape[1])
        levels.append(windows[top, left].ravel())
    return (np.array(levels) + rng.random((n_rows, SIDE * SIDE))) / GREY_LEVELS


def _corrupt(clean: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.float64]:
    """Add Gaussian noise, and then salt and pepper."""
    corrupted = np.clip(rng.normal(clean, NOISE_DEVIATION), 0, 1)
    lost = rng.random(clean.shape) < SHARE_OF_LOST_PIXELS
    corrupted[lost] = rng.integers(2, size=np.count_nonzero(lost))
    return corrupted


def make_patches() -> list[Patches]:
    """Return x, y, x_test and y_test, with a flattened patch in each row."""
    rng = np.random.default_rng(0)
    arrays = []
    for photographs, n_rows in (TRAINING_PHOTOGRAPHS, TRAINING_ROWS), (TEST_PHOTOGRAPHS, TEST_ROWS):
        clean = _clean_patches(photographs, n_rows, rng)
        corrupted = _corrupt(clean, rng)
        shuffled = rng.permutation(n_rows)
        arrays += [corrupted[shuffled].astype(np.float32), clean[shuffled].astype(np.float32)]
    return arrays
