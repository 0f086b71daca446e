"""The arrays on which lightnson and its peers race."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
from scipy import ndimage

STEREO_WEIGHT = 6.0
STEREO_CAP = 18.0


def ising(height: int, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return blobs under noise as unary energies, and edge weights that fall with the contrast."""
    rng = np.random.default_rng(0)
    blobs = ndimage.gaussian_filter(rng.normal(size=(height, width)), 20) > 0
    image = blobs + 0.7 * rng.normal(size=blobs.shape)
    across, down = (1.5 * np.exp(-(np.diff(image, axis=axis) ** 2) / 4) for axis in (1, 0))
    return (image[..., None] - [0, 1]) ** 2, across, down


def random_grid() -> tuple[np.ndarray, np.ndarray]:
    """Return unary energies (100, 100, 8), and a table with no structure to exploit."""
    rng = np.random.default_rng(0)
    return rng.normal(size=(100, 100, 8)), 0.5 * rng.normal(size=(8, 8))


def stereo() -> np.ndarray:
    """Return each pixel's capped difference of colour at 64 disparities, for the motorcycle."""
    from skimage.data import stereo_motorcycle

    left, right, _ = (image.astype(float) for image in stereo_motorcycle())
    shifted = (right[:, np.maximum(np.arange(right.shape[1]) - d, 0)] for d in range(64))
    return np.stack([np.abs(left - image).mean(axis=2).clip(0, 20) for image in shifted], axis=2)


def words(data: Path, folds: Collection[int]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the pixels and the letters of these folds' words."""
    with np.load(data / "ocr.npz") as file:
        x, y = (np.split(file[key], file["offsets"][1:-1]) for key in "xy")
        chosen = np.flatnonzero(np.isin(file["fold"], list(folds)))
    return [x[i] for i in chosen], [y[i] for i in chosen]
