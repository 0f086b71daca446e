// The density with its gradient, in five stages. Plain twin: ReferenceBackend.log_prob_grad.
//
// A training batch has too few nodes and rows to fill a card. So the stages that cost most have a
// thread for each kernel, and leave their results in scratch memory for the next.

#define STAGE_PARAMETERS                                                                      \
    PROBLEM_PARAMETERS, Index n_nodes, const Index *node_of_dim, const real *row_weights,     \
        real *result, real *parameters_gradient, real *predicted_gradient, real *offset_gradient
#define STAGE(node, row)                                                                      \
    Stage(                                                                                    \
        PROBLEM, node, row, n_nodes, parameters_gradient, predicted_gradient                  \
    )

// One node in one row. The scratch memory is (V + 2 nodes N, n), for the largest N.
struct Stage : Node {
    const Slots q, r;  // the kernels' log weights given the parents, and given the outputs too
    const Slots parameters, predicted;  // this row's gradients, (R) and (S)

    HELPER Stage(
        const Problem &problem, Index node, Index at, Index n_nodes, real *parameters_gradient,
        real *predicted_gradient
    )
        : Node(problem, node, at, scratch_from(problem, at, problem.node(node, FIRST_DIM))),
          q(scratch_from(p, at, p.node(n_nodes, FIRST_DIM) + 2 * node * p.most_kernels)),
          r(q.after(n_kernels)), parameters{parameters_gradient + at, p.n_rows},
          predicted{predicted_gradient + at, p.n_rows} {}

    static HELPER Slots scratch_from(const Problem &p, Index row, Index first) {
        return Slots{p.scratch + row, p.n_rows}.after(first);
    }

    HELPER void record(Index parameter, real gradient) const {
        parameters[parameter] = gradient;
        if (p.source[parameter] >= 0) predicted[p.source[parameter]] = p.gain[parameter] * gradient;
    }

    // The gradient of v[j]. It is minus that of the centres, which the fourth stage has written.
    HELPER real value_gradient(Index j) const {
        real sum = 0;
        for (Index k = 0; k < n_kernels; k++) sum -= parameters[centre_row(j, k)];
        return sum;
    }

    HELPER real scale_gradient(Index j, real of_value, real row_weight) const {
        if (!(fabs(log_scale(j)) < real(LOG_LIMIT))) return 0;
        if (!confined(j)) return -of_value * v[j] - (j < n_parents ? 0 : row_weight);
        real by_log_c = 0;
        for (Index k = 0; k < n_kernels; k++) by_log_c += exp(r[k]) * term(j, k).by_log_c;
        return -of_value * v[j] - row_weight * by_log_c;
    }
};

// 1. A thread for each dimension and row.
KERNEL stage_values(STAGE_PARAMETERS) {
    FOR_EACH(i, PROBLEM.node(n_nodes, FIRST_DIM) * n_rows) {
        const Stage node = STAGE(node_of_dim[i / n_rows], i % n_rows);
        const Index j = i / n_rows - node.first_dim;
        node.v[j] = node.value(j);
    }
}

// 2. A thread for each kernel and row: its terms for the parents, and for the own outputs.
KERNEL stage_terms(STAGE_PARAMETERS) {
    FOR_EACH(i, n_nodes * most_kernels * n_rows) {
        const Stage node = STAGE(i / n_rows / most_kernels, i % n_rows);
        const Index k = i / n_rows % most_kernels;
        if (k >= node.n_kernels) continue;
        real gate = node.parameter(node.first_row + k), own = 0;
        for (Index j = 0; j < node.n_parents; j++) gate += node.term(j, k).value;
        for (Index j = node.n_parents; j < node.n_dims; j++) own += node.term(j, k).value;
        node.q[k] = gate;
        node.r[k] = own;
    }
}

// 3. A thread for each node and row: the two sums over kernels, Eq. 22.
KERNEL stage_sums(STAGE_PARAMETERS) {
    FOR_EACH(i, n_nodes * n_rows) {
        const Stage node = STAGE(i / n_rows, i % n_rows);
        node.q.normalize(node.n_kernels);
        for (Index k = 0; k < node.n_kernels; k++) node.r[k] += node.q[k];
        result[i] = node.r.normalize(node.n_kernels) + node.log_jacobian(node.n_parents, node.n_dims);
    }
}

// 4. A thread for each kernel and row: the gradients of its parameters.
KERNEL stage_kernels(STAGE_PARAMETERS) {
    FOR_EACH(i, n_nodes * most_kernels * n_rows) {
        const Stage node = STAGE(i / n_rows / most_kernels, i % n_rows);
        const Index k = i / n_rows % most_kernels;
        if (k >= node.n_kernels) continue;
        const real q = row_weights[node.row] * exp(node.q[k]);
        const real r = row_weights[node.row] * exp(node.r[k]);
        node.record(node.first_row + k, r - q);  // Eq. 31
        // A centre's gradient first collects what later dimensions' links send back.
        for (Index j = 0; j < node.n_dims; j++) node.parameters[node.centre_row(j, k)] = 0;
        for (Index j = node.n_dims - 1; j >= 0; j--) {
            const Kernel at = node.kernel(j, k);
            const real share = j < node.n_parents ? r - q : r, u = at.standardised(node.v[j]);
            const Term term = node.term(j, k);
            const real u_gradient = share * term.by_u;
            const real residual_gradient = u_gradient * exp(-at.log_bandwidth);
            const Index centre = node.centre_row(j, k);
            node.record(centre, node.parameters[centre] - residual_gradient);  // Eq. 26
            const bool free = fabs(at.log_bandwidth) < real(LOG_LIMIT);
            node.record(centre + node.n_kernels, free ? -share * term.by_log_c - u_gradient * u : 0);  // Eq. 30
            for (Index link = node.first_link(j); link < j; link++) {
                const Index slope = node.slope_row(j, k, link);
                node.parameters[node.centre_row(link, k)] += residual_gradient * node.parameter(slope);
                node.record(slope, -residual_gradient * node.deviation(link, k));
            }
        }
    }
}

// 5. A thread for each dimension and row: the gradients of its shift and its scale.
KERNEL stage_dimensions(STAGE_PARAMETERS) {
    FOR_EACH(i, PROBLEM.node(n_nodes, FIRST_DIM) * n_rows) {
        const Stage node = STAGE(node_of_dim[i / n_rows], i % n_rows);
        const Index j = i / n_rows - node.first_dim, shift = node.dim(j, ROW), scale = shift + 1;
        const real of_value = node.value_gradient(j);
        offset_gradient[i] = -of_value * exp(-node.log_scale(j));
        node.record(shift, offset_gradient[i]);
        const real of_scale = node.scale_gradient(j, of_value, row_weights[node.row]);
        if (j < node.n_parents) {
            node.parameters[scale] = of_scale;
            continue;
        }
        node.record(scale, of_scale);
        // The parents' scales may be tied to the first output's. One thread sums their gradients.
        for (Index parent = 0; j == node.n_parents && parent < node.n_parents; parent++) {
            const Index tied = node.dim(parent, ROW) + 1;
            if (source[tied] < 0) continue;
            const real of_tied = node.scale_gradient(parent, node.value_gradient(parent), 0);
            node.predicted[source[tied]] += gain[tied] * of_tied;
        }
    }
}
