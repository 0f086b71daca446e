"""Learn a pictorial structure of six parts, on 6,000 positions each, from simulated images."""

import resource
import time

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import lightnson as ln
from benchmarks import report

SHAPE = 75, 80
PATCH = 5
# Each part's parent, and where it rests as seen from that.
LIMBS = {
    "head": ("torso", (-12, 0)),
    "left arm": ("torso", (-3, -11)),
    "right arm": ("torso", (-3, 11)),
    "left leg": ("torso", (15, -5)),
    "right leg": ("torso", (15, 5)),
}
PARTS = ["torso", *LIMBS]
SWAY = 1.5  # the deviation of a limb's place
CONTRAST = 0.7  # of a part's pixels, in deviations of the noise


def figures(n: int, seed: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the pixels round each position of some images, and the parts' positions."""
    looks = CONTRAST * np.random.default_rng(0).choice([-1, 1], (len(PARTS), PATCH, PATCH))
    rng = np.random.default_rng(seed)
    offsets = np.array([(0, 0), *(offset for _, offset in LIMBS.values())])
    patches, labels = [], []
    for _ in range(n):
        image = rng.normal(size=np.add(SHAPE, PATCH - 1)).astype(np.float32)
        sway = SWAY * rng.normal(size=offsets.shape) * offsets.any(axis=1, keepdims=True)
        places = rng.integers((20, 20), (52, 60)) + np.rint(offsets + sway).astype(int)
        for (row, column), look in zip(places, looks, strict=True):
            image[row : row + PATCH, column : column + PATCH] += look
        patches.append(sliding_window_view(image, (PATCH, PATCH)).reshape(-1, PATCH**2))
        labels.append(np.ravel_multi_index(places.T, SHAPE))
    return patches, np.array(labels)


def graph_of(patches: np.ndarray, springs: bool) -> ln.FeatureGraph:
    """Return a detector for each part, and perhaps a spring for each limb."""
    graph = ln.FeatureGraph([len(patches)] * len(PARTS))
    for v, part in enumerate(PARTS):
        graph.add_factor([v], patches, weights=part)
        if springs and part in LIMBS:
            graph.add_spring((PARTS.index(LIMBS[part][0]), v), SHAPE, weights=f"{part} spring")
    return graph


def row(springs: bool) -> list[str]:
    """Fit on 200 images, and test on 200 others."""
    (x, y), (test, truth) = figures(200, 1), figures(200, 2)
    x, test = ([graph_of(patches, springs) for patches in part] for part in (x, test))
    ln.LogLinear().fit(x[:2], y[:2])  # compiles
    start = time.perf_counter()
    model = ln.LogLinear().fit(x, y)
    seconds = time.perf_counter() - start
    error = ""
    if springs:
        found = [model.weights_[f"{part} spring"]["offset"] for part in LIMBS]
        error = f"{np.abs(np.subtract(found, [rest for _, rest in LIMBS.values()])).max():.2f}"
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    cells = f"{model.score(test, truth):.3f}", error, f"{seconds:.0f}", f"{megabytes:,.0f}"
    return ["with springs" if springs else "detectors alone", *cells]


if __name__ == "__main__":
    print(report.machine())
    header = "model", "parts found", "largest error of an offset", "seconds", "peak MB"
    report.print_table(header, map(row, (False, True)))
