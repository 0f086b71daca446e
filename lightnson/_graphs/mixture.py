"""The paper's kernel mixture, for users: its density, conditioning and gradients.

This module does the linear algebra of general bandwidth matrices. It hands the backend one
canonical node whose kernels are already whitened, u = B⁻¹(y - μ).
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightnson._base import checks
from lightnson._base.checks import Seed
from lightnson._base.limits import refuse_large
from lightnson.backends import get_backend
from lightnson.backends.arrays import Array
from lightnson.backends.families import FAMILIES
from lightnson.backends.layout import Layout, Node, Theta


class MixtureGradient(NamedTuple):
    """The result of `KernelMixture.log_prob_grad`: a named tuple of three arrays, in this order.

    Attributes:
        weights: ∂ log p / ∂w, (..., N).
        centers: ∂ log p / ∂μ, (..., N, d).
        bandwidths: ∂ log p / ∂B, (..., N, d, d).
    """

    weights: NDArray[Any]
    centers: NDArray[Any]
    bandwidths: NDArray[Any]


@lru_cache(maxsize=32)
def _unit_layout(n_dims: int, n_kernels: int, kernel: str, dtype: str) -> Layout:
    node = Node((), tuple(range(n_dims)), np.eye(n_dims), tuple(range(n_dims)))
    return Layout([node], n_kernels, kernel, {"logit": 1.0, "centre": 1.0}, dtype)


def _floats(name: str, value: ArrayLike, dtype: Any) -> Array:
    try:
        array = np.array(checks.on_host(value))
        array = array.astype(dtype, casting="unsafe" if array.dtype == object else "same_kind")
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be an array of real numbers") from None
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but holds NaN or infinity")
    return array


class KernelMixture:
    """A mixture of N kernels in d dimensions, or a batch of such mixtures.

        p(y) = Σ_k w_k |det B_k|⁻¹ κ(B_k⁻¹ (y - μ_k))

    κ is a product of one-dimensional densities. For the Gaussian the covariance is B Bᵀ.
    Leading axes broadcast, between the parameters and with y. The arithmetic is in float32
    if the centres and bandwidths are, and else in float64.

    Args:
        weights: w, (..., N). They are scaled to sum to 1.
        centers: μ, (..., N, d).
        bandwidths: B, (..., N, d, d), any invertible matrices.
        kernel: "gaussian", "student_t" (4 degrees of freedom), "laplace" or "logistic".
        backend: "cpu", "gpu" or "numpy"; None reads ``LIGHTNSON_BACKEND``, and else means "cpu".

    >>> import numpy as np
    >>> import lightnson as ln
    >>> m = ln.KernelMixture([0.5, 0.5], [[-1.0, -1.0], [1.0, 1.0]], [np.eye(2), np.eye(2)])
    >>> m.condition([0], [1.0]).weights.round(3)
    array([0.119, 0.881])
    """

    def __init__(
        self,
        weights: ArrayLike,
        centers: ArrayLike,
        bandwidths: ArrayLike,
        *,
        kernel: str = "gaussian",
        backend: str | None = None,
    ) -> None:
        self._kernel: str = checks.choice("kernel", kernel, FAMILIES)
        self._backend = get_backend(backend)
        single = all(getattr(part, "dtype", None) == np.float32 for part in (centers, bandwidths))
        self._dtype = "float32" if single else "float64"
        w = _floats("weights", weights, self._dtype)
        mu = _floats("centers", centers, self._dtype)
        b = _floats("bandwidths", bandwidths, self._dtype)
        shapes = f"weights {w.shape}, centers {mu.shape} and bandwidths {b.shape}"
        n, d = mu.shape[-2:] if mu.ndim >= 2 else (0, 0)
        if not n * d or w.shape[-1:] != (n,) or b.shape[-3:] != (n, d, d):
            raise ValueError(
                f"the shapes must be (..., N), (..., N, d) and (..., N, d, d): {shapes}"
            )
        try:
            self._batch = np.broadcast_shapes(w.shape[:-1], mu.shape[:-2], b.shape[:-3])
        except ValueError:
            raise ValueError(f"the leading axes do not broadcast: {shapes}") from None
        if (w < 0).any() or not w.any(axis=-1).all():
            raise ValueError("weights must not be negative, and each mixture needs a positive one")
        sign, self._log_det = np.linalg.slogdet(b)
        if not sign.all():
            where = tuple(np.argwhere(sign == 0)[0].tolist())
            raise ValueError(f"bandwidths must be invertible, but the one at {where} is singular")
        self._inverse = np.linalg.inv(b)
        self._weights = np.broadcast_to(w / w.sum(axis=-1, keepdims=True), (*self._batch, n))
        self._centers = np.broadcast_to(mu, (*self._batch, n, d))
        self._bandwidths = np.broadcast_to(b, (*self._batch, n, d, d))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_backend": self._backend.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        backend = state["_backend"]  # 0.1.0 pickled the object, and not its name
        self._backend = get_backend(getattr(backend, "name", backend))

    @property
    def weights(self) -> NDArray[Any]:
        """The weights, (..., N)."""
        return self._weights

    @property
    def centers(self) -> NDArray[Any]:
        """The centres, (..., N, d)."""
        return self._centers

    @property
    def bandwidths(self) -> NDArray[Any]:
        """The bandwidth matrices, (..., N, d, d)."""
        return self._bandwidths

    @property
    def kernel(self) -> str:
        """The name of the kernel family."""
        return self._kernel

    def __repr__(self) -> str:
        n, d = self.centers.shape[-2:]
        return (
            f"<KernelMixture of {n} {self.kernel} kernels in {d} dimensions, batch {self._batch}>"
        )

    def log_prob(self, y: ArrayLike) -> NDArray[Any]:
        """Return log p(y) for y (..., d)."""
        u = self._whiten(self._points("y", y))
        layout, theta, origin, log_mass = self._canonical(u, self._log_weights())
        return self._backend.log_prob(layout, theta, origin).reshape(u.shape[:-2]) + log_mass

    def sample(self, n: int, *, random_state: Seed = None) -> NDArray[Any]:
        """Return n independent draws, (n, ..., d)."""
        n = checks.integer("n", n, 0)
        rng = checks.generator(random_state)
        n_kernels, d = self.centers.shape[-2:]
        count = n * math.prod(self._batch)
        refuse_large(f"drawing {n} samples", count * (d * d + 2 * d + n_kernels // 8))
        cumulative = np.cumsum(self.weights, axis=-1, dtype=np.float64)
        picks = rng.random((n, *self._batch, 1)) * cumulative[..., -1:]
        kernels = (cumulative <= picks).sum(axis=-1)
        chosen = (*np.indices(self._batch, sparse=True), kernels)
        u = FAMILIES[self.kernel].draw(rng, (n, *self._batch, self.centers.shape[-1], 1))
        return self.centers[chosen] + (self.bandwidths[chosen] @ u.astype(self._dtype))[..., 0]

    def condition(self, indices: Sequence[int], values: ArrayLike) -> "KernelMixture":
        """Return the mixture over the other dimensions, given values (..., len(indices)).

        This is Eq. 22-25, with centres that follow the values where B couples them. Kernels
        other than the Gaussian need a B that is block-triangular for these indices.
        """
        given, rest = self._split("indices", indices)
        marginal, coupling, remainder, _ = self._factor(given, rest)
        u = marginal._whiten(marginal._points("values", values))
        # A further dimension, whose mixture given the others has the weights of Eq. 23.
        padded = np.concatenate([u, np.zeros_like(u[..., :1])], axis=-1)
        layout, theta, origin, _ = marginal._canonical(padded, marginal._log_weights())
        log_weights = self._backend.condition(layout, theta, origin, len(given)).log_weights
        weights = np.exp(log_weights[..., 0].T).reshape(u.shape[:-1])
        centers = self.centers[..., rest] + (coupling @ u[..., None])[..., 0]
        return self._like(weights, centers, remainder)

    def log_prob_grad(self, y: ArrayLike, *, given: Sequence[int] | None = None) -> MixtureGradient:
        """Return the gradient of log p(y), or of log p(rest | given): Eq. 26-33 over the density.

        The weights count as unconstrained. With `given`, and a kernel other than the Gaussian,
        the entries of B that must stay zero get the joint density's gradient.
        """
        points = self._points("y", y)
        u = self._whiten(points)
        # Each kernel alone gives its density η_k and its score.
        layout, theta, origin, _ = self._canonical(u[..., None, :], np.zeros(1, u.dtype))
        ones = np.ones(origin.shape[1], u.dtype)
        log_kernel, gradient = self._backend.log_prob_grad(layout, theta, origin[..., 0], ones)
        score = -gradient.predicted[1:].T.reshape(u.shape)
        log_ratio = log_kernel.reshape(u.shape[:-1]) - self._log_det
        with np.errstate(divide="ignore", over="ignore"):
            log_weights = np.log(self.weights)
            # The peak goes first, or far from the kernels its rounding would swamp their ratios.
            log_ratio -= np.where(self.weights > 0, log_ratio, -np.inf).max(axis=-1, keepdims=True)
            log_ratio -= np.logaddexp.reduce(log_ratio + log_weights, axis=-1, keepdims=True)
            responsibility = np.exp(log_ratio + log_weights)  # w_k η_k / p(y)
            weights = np.exp(log_ratio)  # Eq. 31: η_k / p(y)
        # This takes a gradient with respect to u to one with respect to μ.
        pullback = -responsibility[..., None, None] * np.swapaxes(self._inverse, -1, -2)
        centers = (pullback @ score[..., None])[..., 0]  # Eq. 26
        outer = score[..., :, None] * u[..., None, :]
        bandwidths = pullback @ (np.eye(u.shape[-1], dtype=u.dtype) + outer)  # Eq. 30
        if given is not None:
            # log p(rest | given) = log p(y) - log p(given)
            indices, rest = self._split("given", given)
            marginal, _, _, basis = self._factor(indices, rest)
            of_given = marginal.log_prob_grad(points[..., indices])
            weights -= of_given.weights
            centers[..., indices] -= of_given.centers
            bandwidths[..., indices, :] -= of_given.bandwidths @ basis
        return MixtureGradient(weights, centers, bandwidths)

    def _like(self, weights: Array, centers: Array, bandwidths: Array) -> "KernelMixture":
        name = self._backend.name
        return KernelMixture(weights, centers, bandwidths, kernel=self.kernel, backend=name)

    def _points(self, name: str, y: ArrayLike) -> Array:
        points = _floats(name, y, self._dtype)
        d = self.centers.shape[-1]
        problem = (
            f"{name} must be (..., {d}) for mixtures of batch {self._batch}, not {points.shape}"
        )
        if points.shape[-1:] != (d,):
            raise ValueError(problem)
        try:
            np.broadcast_shapes(points.shape[:-1], self._batch)
        except ValueError:
            raise ValueError(problem) from None
        return points

    def _whiten(self, y: Array) -> Array:
        """Return u = B⁻¹(y - μ) for each kernel, (..., N, d)."""
        return (self._inverse @ (y[..., None, :] - self.centers)[..., None])[..., 0]

    def _log_weights(self) -> Array:
        """Return log(w / |det B|)."""
        with np.errstate(divide="ignore"):
            return np.log(self.weights) - self._log_det

    def _canonical(self, u: Array, logits: Array) -> tuple[Layout, Theta, Array, Array]:
        """State whitened kernels u (..., N, d) as a node with centres -u, seen from the origin.

        The last result is the log of the weights' sum, which the backend divides out.
        """
        *batch, n, d = u.shape
        layout = _unit_layout(d, n, self.kernel, self._dtype)
        size = math.prod(batch)
        rows = np.broadcast_to(logits, u.shape[:-1]).reshape(size, n).T
        predicted = np.concatenate([rows, -u.reshape(size, n, d).T.reshape(d * n, size)])
        zeros = np.zeros((d, size), u.dtype)
        theta = Theta(
            np.zeros(layout.n_parameters, u.dtype), np.ascontiguousarray(predicted), zeros
        )
        return layout, theta, zeros[..., None], np.logaddexp.reduce(logits, axis=-1)

    def _split(self, name: str, indices: Sequence[int]) -> tuple[list[int], list[int]]:
        d = self.centers.shape[-1]
        given = list(indices) if np.ndim(indices) == 1 else []
        valid = all(checks.is_integer(i) and 0 <= i < d for i in given)
        if not valid or not 0 < len(set(given)) == len(given) < d:
            raise ValueError(
                f"{name} must list some, but not all, of the dimensions 0 to {d - 1}, "
                f"each once; got {indices!r}"
            )
        return given, [i for i in range(d) if i not in given]

    def _factor(
        self, given: list[int], rest: list[int]
    ) -> tuple["KernelMixture", Array, Array, Array]:
        """Write B, with the given rows first, as [[B', 0], [C, B_y]] Q, where Q keeps κ as it is.

        Returns the given dimensions' mixture, C, B_y, and the first rows of Q.
        """
        p = len(given)
        rows = self.bandwidths[..., given + rest, :]
        used = rows[..., :p, :].any(axis=-2)
        if (used.sum(axis=-1) == p).all():  # a permutation of the columns is enough
            order = np.argsort(~used, axis=-1, kind="stable")
            basis = np.eye(rows.shape[-1], dtype=rows.dtype)[order]
            lower = np.take_along_axis(rows, order[..., None, :], axis=-1)
        elif self.kernel == "gaussian":  # LQ; forming B Bᵀ would lose small variances
            q, r = np.linalg.qr(np.swapaxes(rows, -1, -2))
            basis = np.swapaxes(q, -1, -2)
            lower = np.swapaxes(r, -1, -2)
        else:
            raise ValueError(
                f"{self.kernel} kernels can be conditioned on {given} only where the bandwidths "
                f"are block-triangular for them: those rows may use no more than {p} columns"
            )
        marginal = self._like(self.weights, self.centers[..., given], lower[..., :p, :p])
        return marginal, lower[..., p:, :p], lower[..., p:, p:], basis[..., :p, :]
