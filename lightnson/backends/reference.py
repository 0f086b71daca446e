"""The "numpy" backend: each equation stated plainly. Every other backend is tested against it.

Equation numbers are those of Lehrmann and Sigal (2017), supplementary material.
"""

from collections.abc import Sequence

import numpy as np

from .arrays import Array
from .domains import PLAIN
from .layout import FARTHEST, LOG_LIMIT, Layout, Theta
from .protocol import (
    BETA1,
    BETA2,
    EPSILON,
    Backend,
    Buffers,
    Conditional,
    Connection,
    Filter,
    Noise,
    OutputLayer,
    Step,
    Waves,
)
from .reference_domains import draw_within, log_shares, own_term


def _normalize(log_weights: Array) -> tuple[Array, Array]:
    """Return log weights that sum to one over the first axis, and the log of their old sum."""
    peak = log_weights.max(axis=0)
    shifted = log_weights - peak  # first, or a far parent's huge terms would swallow the rest
    log_sum = np.log(np.exp(shifted).sum(axis=0))
    return shifted - log_sum, peak + log_sum


def _angles(features: Array, waves: Waves) -> Array:
    """Return each wave's angle in each row, (P, N_WAVES, n)."""
    x = features.T[: len(waves.gain), None]
    return 2 * np.pi * (waves.frequency[..., None] * x + waves.phase[..., None])


def _at_places(maps: Array, places: Array) -> Array:
    """Return maps[:, places], with zeros at the place -1."""
    return np.pad(maps, [(0, 0), (0, 1), (0, 0)])[:, places]


class _Mixture:
    """One node's joint mixture, which absorbs its dimensions one at a time.

    Arrays are (n, M) for a dimension and (N, n, M) for its kernels.
    """

    def __init__(
        self, layout: Layout, index: int, theta: Theta, y: Array, limits: Array | None = None
    ) -> None:
        node = layout.nodes[index]
        rows = layout.rows[index]
        self.family = layout.family
        self.y = y
        self.first_link = node.first_link
        self.outputs = node.parents + node.outputs
        self.n_parents = len(node.parents)
        self.domains = [layout.domains[output] for output in self.outputs]
        self.limits = [None if limits is None else limits[j, ..., None] for j in self.outputs]
        seen = zip(self.domains, node.parents, node.views, strict=False)
        self.parents = [domain.view(y[parent], view) for domain, parent, view in seen]
        self.frame = node.frame.astype(y.dtype)

        def get(where: Array) -> Array:
            return layout.values(theta, where)[..., None]

        self.shift = get(rows.shift) + theta.offset[rows.dims, :, None]
        self.log_scale = np.clip(get(rows.log_scale), -LOG_LIMIT, LOG_LIMIT)
        self.centre = get(rows.centre)
        self.log_bandwidth = np.clip(get(rows.log_bandwidth), -LOG_LIMIT, LOG_LIMIT)
        self.slope = [get(where) for where in rows.slope]
        self.log_weights = get(rows.logit) + np.zeros_like(y[0])
        self.v: list[Array] = []
        self.d: list[Array] = []
        self.u: list[Array] = []
        # The derivatives of each kernel's term, as in `reference_domains.Term`.
        self.by_u: list[Array] = []
        self.by_log_c: list[Array | float] = []

    def confined(self, j: int) -> bool:
        """Return whether dimension j is an own output with a domain or with limits."""
        return j >= self.n_parents and (self.domains[j].kind != PLAIN or self.limits[j] is not None)

    def _framed(self, j: int, stop: int) -> Array:
        values = [
            *self.parents,
            *(self.y[output] for output in self.outputs[self.n_parents : stop]),
        ]
        if stop > j and self.confined(j):
            values[j] = np.nan_to_num(values[j])
        stacked = np.reshape(values, (stop, *self.y.shape[1:])).astype(self.y.dtype)
        return np.tensordot(self.frame[j, :stop], stacked, 1) - self.shift[j]

    def _log_jacobian(self, j: int) -> Array:
        return np.log(self.frame[j, j]) - self.log_scale[j]

    def _followed(self, j: int) -> Array:
        links = self.d[self.first_link[j] : j]
        return sum(slope * d for slope, d in zip(self.slope[j], links, strict=True))

    def absorb(self, j: int) -> None:
        """Multiply each weight by its kernel's density in dimension j: Eq. 21."""
        v = self._framed(j, max(j + 1, self.n_parents)) * np.exp(-self.log_scale[j])
        d = v - self.centre[j]
        u = np.clip((d - self._followed(j)) * np.exp(-self.log_bandwidth[j]), -FARTHEST, FARTHEST)
        if self.confined(j):
            c = np.exp(self._log_jacobian(j) - self.log_bandwidth[j])
            y = self.y[self.outputs[j]]
            found = own_term(self.domains[j], self.family, y, self.limits[j], u, c)
            term, by_u, by_log_c = (part.astype(u.dtype) for part in found)
            term -= self._log_jacobian(j)  # which `log_density` adds for every kind
        else:
            term = self.family.log_density(u) - self.log_bandwidth[j]
            by_u = self.family.score(u)
            by_log_c = 1.0
        self.log_weights = self.log_weights + term
        self.by_u.append(by_u)
        self.by_log_c.append(by_log_c)
        self.v.append(v)
        self.d.append(d)
        self.u.append(u)

    def absorb_all(self, dims: range) -> Array:
        """Absorb these dimensions, normalise, and return the log of the weights' sum."""
        for j in dims:
            self.absorb(j)
        self.log_weights, log_sum = _normalize(self.log_weights)
        return log_sum

    def log_density(self, own: range) -> Array:
        """Absorb own outputs, and return their log density in the units of y: Eq. 22."""
        return self.absorb_all(own) + sum(map(self._log_jacobian, own))

    def conditional(self, j: int) -> Conditional:
        """Return the mixture of own dimension j, once those before it are absorbed: Eq. 23."""
        unit = np.exp(self.log_scale[j]) / self.frame[j, j]
        origin = -self._framed(j, j) / self.frame[j, j]
        centres = origin + unit * (self.centre[j] + self._followed(j))
        bandwidths = unit * np.exp(self.log_bandwidth[j])
        return Conditional(*np.broadcast_arrays(self.log_weights, centres, bandwidths))

    def draw(self, j: int, picks: Array, draws: Array) -> tuple[Array, Array, Array | float]:
        """Return own dimension j's draws, their innovations, and its limits' log probability."""
        log_weights, centres, bandwidths = self.conditional(j)
        candidates = free = centres + bandwidths * draws
        log_mass: Array | float = 0.0
        if self.confined(j):
            kernels = self.domains[j], self.family, self.limits[j], centres, bandwidths
            candidates = draw_within(*kernels, draws)
            if self.domains[j].n_classes:
                centres = free = candidates
            if self.limits[j] is not None:
                log_weights, log_mass = _normalize(log_weights + log_shares(*kernels))
        weights = np.exp(log_weights)
        begun = (np.cumsum(weights, axis=0) - weights <= picks) & (weights > 0)
        chosen = len(weights) - 1 - np.argmax(begun[::-1], axis=0)
        drawn, unconfined = (np.take_along_axis(a, chosen[None], 0)[0] for a in (candidates, free))
        return drawn, unconfined - (weights * centres).sum(axis=0), log_mass


class ReferenceBackend(Backend):
    """Plain NumPy, one node at a time."""

    name = "numpy"

    def log_prob(
        self,
        layout: Layout,
        theta: Theta,
        y: Array,
        nodes: Sequence[int] | None = None,
        limits: Array | None = None,
    ) -> Array:
        terms = []
        for index in range(len(layout.nodes)) if nodes is None else nodes:
            node = _Mixture(layout, index, theta, y, limits)
            node.absorb_all(range(node.n_parents))
            terms.append(node.log_density(range(node.n_parents, len(node.outputs))))
        return np.array(terms)

    def log_prob_grad(
        self,
        layout: Layout,
        theta: Theta,
        y: Array,
        row_weights: Array,
        limits: Array | None = None,
    ) -> tuple[Array, Theta]:
        result = np.empty((len(layout.nodes), y.shape[1]), y.dtype)
        full = np.zeros((layout.n_parameters, y.shape[1], 1), y.dtype)
        offset = np.empty_like(theta.offset)
        for index, rows in enumerate(layout.rows):
            node = _Mixture(layout, index, theta, y[..., None], limits)
            node.absorb_all(range(node.n_parents))
            q = np.exp(node.log_weights)  # the weights given the parents
            result[index] = node.log_density(range(node.n_parents, len(node.outputs)))[:, 0]
            r = np.exp(node.log_weights)  # the weights given the outputs too

            full[rows.logit] = r - q  # Eq. 31, through the softmax and the conditioning
            d_gradient = np.zeros_like(node.d)
            for j in reversed(range(len(node.outputs))):
                own = j >= node.n_parents
                share = r if own else r - q
                u_gradient = share * node.by_u[j]
                c_gradient = share * node.by_log_c[j]
                free = np.abs(node.log_bandwidth[j]) < LOG_LIMIT
                bandwidth_gradient = -(c_gradient + u_gradient * node.u[j])  # Eq. 30
                full[rows.log_bandwidth[j]] = bandwidth_gradient * free
                residual_gradient = u_gradient * np.exp(-node.log_bandwidth[j])
                for link, i in enumerate(range(node.first_link[j], j)):
                    full[rows.slope[j][link]] = -residual_gradient * node.d[i]  # Eq. 30
                    d_gradient[i] -= residual_gradient * node.slope[j][link]
                d_gradient[j] += residual_gradient
                full[rows.centre[j]] = -d_gradient[j]  # Eq. 26
                v_gradient = d_gradient[j].sum(axis=0)
                full[rows.shift[j]] = -v_gradient * np.exp(-node.log_scale[j])
                free = np.abs(node.log_scale[j]) < LOG_LIMIT
                scale_gradient = -(c_gradient.sum(axis=0) * own + v_gradient * node.v[j])
                full[rows.log_scale[j]] = scale_gradient * free
            offset[rows.dims] = full[rows.shift, :, 0] * row_weights

        full = full[..., 0] * row_weights
        source = layout.tables.source
        gain = layout.tables.gain
        predicted = np.zeros_like(theta.predicted)
        np.add.at(predicted, source[source >= 0], (gain[:, None] * full)[source >= 0])
        return result, Theta(full.sum(axis=1), predicted, offset)

    def condition(self, layout: Layout, theta: Theta, y: Array, output: int) -> Conditional:
        index, j = layout.locate(output)
        node = _Mixture(layout, index, theta, y)
        node.absorb_all(range(j))
        return node.conditional(j)

    def cdf(self, layout: Layout, theta: Theta, y: Array, probes: Array) -> Array:
        masses = np.empty((*probes.shape, y.shape[2]), y.dtype)
        for output, own in enumerate(probes):
            log_weights, centres, bandwidths = self.condition(layout, theta, y, output)
            for p in range(own.shape[1]):
                below = layout.family.cdf((own[:, p, None] - centres) / bandwidths)
                masses[output, :, p] = (np.exp(log_weights) * below).sum(axis=0)
        return masses

    def sample(
        self,
        layout: Layout,
        theta: Theta,
        y: Array,
        noise: Noise,
        nodes: range,
        log_prob: Array | None = None,
        limits: Array | None = None,
        innovations: Array | None = None,
    ) -> None:
        picks, draws = noise
        for index in nodes:
            node = _Mixture(layout, index, theta, y, limits)
            node.absorb_all(range(node.n_parents))
            for j, output in enumerate(layout.nodes[index].outputs, node.n_parents):
                drawn, innovation, log_mass = node.draw(j, picks[output], draws[output])
                if innovations is not None:
                    innovations[output] = innovation
                missing = np.isnan(y[output])
                y[output] = np.where(missing, drawn, y[output])
                term = node.log_density(range(j, j + 1))
                if log_prob is not None:
                    log_prob[output] = np.where(missing, log_mass, term)

    def head(
        self, layout: Layout, head: OutputLayer, y: Array, row_weights: Array, out: OutputLayer
    ) -> float:
        theta = Theta(head.bias, head.weights @ head.hidden, head.offset)
        if head.local is not None:
            theta.predicted[:] += head.local
        log_prob, gradient = self.log_prob_grad(layout, theta, y, row_weights, head.limits)
        if out.local is not None:
            out.local[:] = gradient.predicted
        out.hidden[:] = head.weights.T @ gradient.predicted
        out.weights[:] = gradient.predicted @ head.hidden.T
        out.bias[:] = gradient.bias
        out.offset[:] = gradient.offset
        return float(log_prob.sum(axis=0) @ row_weights)

    def activate(
        self, z: Array, bias: Array, keep: Array | None, residual: Array | None, out: Array
    ) -> None:
        z += bias[:, None]
        sigmoid = 0.5 + 0.5 * np.tanh(0.5 * z)
        kept = sigmoid if keep is None else keep * sigmoid
        out[:] = z * kept if residual is None else residual + z * kept
        z[:] = kept * (1 + z * (1 - sigmoid))

    def embed(self, features: Array, waves: Waves, out: Array) -> None:
        mixed = waves.mix @ np.cos(_angles(features, waves))
        out[:] = (waves.gain[:, None, None] * mixed).reshape(out.shape)

    def embed_backward(self, features: Array, waves: Waves, upstream: Array, out: Waves) -> None:
        angles = _angles(features, waves)
        gain = waves.gain[:, None, None]
        upstream = upstream.reshape(len(gain), -1, len(features))
        with_waves = upstream @ np.cos(angles).mT
        out.mix[:] = gain * with_waves
        out.gain[:] = (waves.mix * with_waves).sum(axis=(1, 2))
        by_turn = -2 * np.pi * np.sin(angles) * (gain * waves.mix.mT @ upstream)
        out.phase[:] = by_turn.sum(axis=2)
        out.frequency[:] = (by_turn * features.T[: len(gain), None]).sum(axis=2)

    def convolve(self, maps: Array, layer: Filter) -> Array:
        return np.tensordot(layer.weight, _at_places(maps, layer.taps), ((1, 2), (2, 0)))

    def convolve_backward(
        self,
        maps: Array,
        layer: Filter,
        upstream: Array,
        by_weight: Array,
        by_maps: Array | None,
        add: bool,
    ) -> None:
        above = _at_places(upstream, layer.readers)  # (O, P, K, n)
        by_weight[:] = np.tensordot(above, maps, ((1, 3), (1, 2)))
        if by_maps is not None:
            gradient = np.tensordot(layer.weight, above, ((0, 1), (0, 2)))
            by_maps[:] = by_maps + gradient if add else gradient

    def connect(self, maps: Array, weights: Connection, out: Array) -> None:
        out[:] = (weights.shared + weights.own) @ maps.swapaxes(0, 1)

    def connect_backward(
        self, maps: Array, weights: Connection, upstream: Array, by_own: Array, by_maps: Array
    ) -> None:
        by_own[:] = upstream @ maps.transpose(1, 2, 0)
        by_maps[:] = ((weights.shared + weights.own).mT @ upstream).swapaxes(0, 1)

    def update(self, buffers: Buffers, segments: Array, step: Array) -> float:
        rate, max_norm, averaging, first_unbias, second_unbias = Step(*step.tolist())
        norm = float(np.linalg.norm(buffers.gradient.astype(np.float64)))
        if not np.isfinite(norm):
            return norm
        clip = max_norm / max(norm, max_norm)
        for start, stop, factor, decay in segments.tolist():
            values, gradient, first, second, average = (b[int(start) : int(stop)] for b in buffers)
            first += (1 - BETA1) * (clip * gradient - first)
            second += (1 - BETA2) * ((clip * gradient) ** 2 - second)
            spread = np.sqrt(second_unbias * second) + EPSILON
            direction = first_unbias * first / spread
            values += rate * factor * (direction - decay * values)
            average += averaging * (values - average)
        return norm * norm
