// Conditioning and ancestral sampling, one thread for each point. Plain twins: ReferenceBackend.

// Turns the kernels of own dimension j into the units of y.
struct Units {
    const real origin, unit;

    HELPER Units(const Node &node, Index j)
        : origin(-node.framed(j, j) / node.diagonal(j)),
          unit(exp(node.log_scale(j)) / node.diagonal(j)) {}

    HELPER real centre(const Kernel &at) const { return origin + unit * (at.centre + at.followed); }
    HELPER real bandwidth(const Kernel &at) const { return unit * exp(at.log_bandwidth); }
};

// Writes the log weights, centres and bandwidths (3, N, n, M) of a node's dimension j: Eq. 23.
KERNEL condition(PROBLEM_PARAMETERS, Index index, Index j, real *out) {
    const Problem problem = PROBLEM;
    const Index field = problem.node(index, N_KERNELS) * problem.n_points();
    FOR_EACH(point, problem.n_points()) {
        const Walk node(problem, index, point);
        node.absorb(0, j);
        const Units units(node, j);
        for (Index k = 0; k < node.n_kernels; k++) {
            const Kernel at = node.kernel(j, k);
            real *entry = out + k * problem.n_points() + point;
            entry[0] = node.log_weights[k];
            entry[field] = units.centre(at);
            entry[2 * field] = units.bandwidth(at);
        }
    }
}

// Writes the masses (D, n, P, M) of each output's mixture below the probes (D, n, P).
KERNEL cdf(PROBLEM_PARAMETERS, Index n_nodes, const real *probes, Index n_probes, real *out) {
    const Problem problem = PROBLEM;
    FOR_EACH(item, n_nodes * problem.n_points()) {
        const Index point = item % problem.n_points();
        const Walk node(problem, item / problem.n_points(), point);
        node.absorb(0, node.n_parents);
        for (Index j = node.n_parents; j < node.n_dims; j++) {
            const Units units(node, j);
            const Index first = (node.dim(j, OUTPUT) * n_rows + node.row) * n_probes;
            for (Index p = first; p < first + n_probes; p++) {
                real below = 0;
                for (Index k = 0; k < node.n_kernels; k++) {
                    const Kernel at = node.kernel(j, k);
                    const real u = (probes[p] - units.centre(at)) / units.bandwidth(at);
                    const real tail = exp(log_tail(family, fmin(fabs(u), real(FARTHEST)), 0));
                    below += exp(node.log_weights[k]) * (u < 0 ? tail : 1 - tail);
                }
                out[p * per_row + point % per_row] = below;
            }
            if (j + 1 < node.n_dims) node.absorb(j, j + 1);
        }
    }
}

// Kernel k's log weight, times its share within the limits of own dimension j, which is NaN.
HELPER real log_weight_within(const Walk &node, Index j, Index k) {
    if (!node.p.limits) return node.log_weights[k];
    return node.log_weights[k] + node.term(j, k).value + node.log_jacobian(j, j + 1);
}

// The log probability of those limits.
HELPER real log_mass_within(const Walk &node, Index j) {
    if (!node.p.limits) return 0;
    node.v[j] = node.value(j);
    real sum = log_weight_within(node, j, 0);
    for (Index k = 1; k < node.n_kernels; k++) sum = log_sum(sum, log_weight_within(node, j, k));
    return sum;
}

// The last kernel with weight whose stretch begins at or before `pick`.
HELPER Index choose(const Walk &node, Index j, real log_mass, real pick) {
    Index chosen = 0;
    real below = 0;
    for (Index k = 0; k < node.n_kernels && below <= pick; k++) {
        real weight = exp(log_weight_within(node, j, k) - log_mass);
        if (weight > 0) chosen = k;
        below += weight;
    }
    return chosen;
}

// Kernel k's draw of own dimension j before any walls and cells, or else its class.
HELPER real unconfined(const Walk &node, Index j, Index k, real draw) {
    const Domain domain = node.domain(j);
    if (domain.kind == CLASSES) return real(k * domain.count / node.n_kernels);
    const Units units(node, j);
    const Kernel at = node.kernel(j, k);
    return units.centre(at) + units.bandwidth(at) * draw;
}

// The mean of those draws, by the weights that `choose` has.
HELPER real mean_draw(const Walk &node, Index j, real log_mass) {
    real mean = 0;
    for (Index k = 0; k < node.n_kernels; k++)
        mean += exp(log_weight_within(node, j, k) - log_mass) * unconfined(node, j, k, 0);
    return mean;
}

// The noise has `noise_points` for each output, and repeats. The last two arrays may be null.
KERNEL sample(
    PROBLEM_PARAMETERS, Index first, Index last, const real *picks, const real *draws,
    Index noise_points, real *terms, real *innovations
) {
    const Problem problem = PROBLEM;
    FOR_EACH(point, problem.n_points()) {
        for (Index index = first; index < last; index++) {
            const Walk node(problem, index, point);
            node.absorb(0, node.n_parents);
            for (Index j = node.n_parents; j < node.n_dims; j++) {
                real &value = y[node.place(j)];
                const bool given = value == value;
                const real log_mass = given ? 0 : log_mass_within(node, j);
                if (!given) {
                    Index noise = node.dim(j, OUTPUT) * noise_points + point % noise_points;
                    const Index k = choose(node, j, log_mass, picks[noise]);
                    const Kernel at = node.kernel(j, k);
                    const Units units(node, j);
                    const real centre = units.centre(at), width = units.bandwidth(at);
                    if (innovations)
                        innovations[node.place(j)] =
                            unconfined(node, j, k, draws[noise]) - mean_draw(node, j, log_mass);
                    value = node.confined(j)
                                ? node.domain(j).draw(family, k, node.n_kernels, centre, width, draws[noise])
                                : centre + width * draws[noise];
                }
                const bool needed = j + 1 < node.n_dims || (given && terms);
                real term = needed ? node.log_prob(j, j + 1) : 0;
                if (terms) terms[node.place(j)] = given ? term : log_mass;
            }
        }
    }
}
