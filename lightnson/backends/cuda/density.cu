// Density and gradient, one thread for each node and point. Plain twins: ReferenceBackend.

// `chosen` is null for all the nodes.
KERNEL log_prob(PROBLEM_PARAMETERS, const Index *chosen, Index n_chosen, real *result) {
    const Problem problem = PROBLEM;
    FOR_EACH(i, n_chosen * problem.n_points()) {
        const Index which = i / problem.n_points();
        const Node node(problem, chosen ? chosen[which] : which, i % problem.n_points());
        node.absorb(0, node.n_parents);
        result[i] = node.log_prob(node.n_parents, node.n_dims);
    }
}

// The gradient for each row of the batch: (R, n), (S, n) and (V, n).
struct Gradient {
    real *parameters, *predicted, *offset;

    // A `tied` parameter shares its predicted row with one that has been recorded.
    HELPER void record(const Node &node, Index r, real value, bool tied = false) const {
        parameters[r * node.p.n_rows + node.row] = value;
        if (node.p.source[r] < 0) return;
        real &entry = predicted[node.p.source[r] * node.p.n_rows + node.row];
        entry = tied ? entry + node.p.gain[r] * value : node.p.gain[r] * value;
    }
};

// Kernel k's parameters, given its weighted shares with (r) and without (q) the own outputs.
HELPER void kernel_gradient(
    const Node &node, const Gradient &out, Index k, real r, real q, Slots back, Slots v_gradient
) {
    out.record(node, node.first_row + k, r - q);  // Eq. 31
    for (Index j = 0; j < node.n_dims; j++) back[j] = 0;  // what later dimensions' links send back
    for (Index j = node.n_dims - 1; j >= 0; j--) {
        const Kernel at = node.kernel(j, k);
        real share = j < node.n_parents ? r - q : r, u = at.standardised(node.v[j]);
        real u_gradient = share * score(node.p.family, u);
        real residual_gradient = u_gradient * exp(-at.log_bandwidth);
        real d_gradient = residual_gradient + back[j];
        v_gradient[j] += d_gradient;
        Index r_centre = node.centre_row(j, k);
        out.record(node, r_centre, -d_gradient);  // Eq. 26
        bool free = fabs(at.log_bandwidth) < real(LOG_LIMIT);
        out.record(node, r_centre + node.p.n_kernels, free ? -share - u_gradient * u : 0);  // Eq. 30
        for (Index i = node.first_link(j); i < j; i++) {
            back[i] -= residual_gradient * node.parameter(node.slope_row(j, k, i));
            out.record(node, node.slope_row(j, k, i), -residual_gradient * node.deviation(i, k));
        }
    }
}

// One point for each row. It needs n_kernels + 2 most_dims slots beyond the node's own.
KERNEL log_prob_grad(
    PROBLEM_PARAMETERS, Index n_nodes, const real *row_weights, real *result,
    real *parameters_gradient, real *predicted_gradient, real *offset_gradient
) {
    const Problem problem = PROBLEM;
    const Gradient out{parameters_gradient, predicted_gradient, offset_gradient};
    FOR_EACH(i, n_nodes * n_rows) {
        const Node node(problem, i / n_rows, i % n_rows);
        const Slots q = node.v.after(most_dims), back = q.after(n_kernels);
        const Slots v_gradient = back.after(most_dims);
        node.absorb(0, node.n_parents);
        for (Index k = 0; k < n_kernels; k++) q[k] = exp(node.log_weights[k]);
        result[i] = node.log_prob(node.n_parents, node.n_dims);

        const real weight = row_weights[node.row];
        for (Index j = 0; j < node.n_dims; j++) v_gradient[j] = 0;
        for (Index k = 0; k < n_kernels; k++) {
            real r = weight * exp(node.log_weights[k]);
            kernel_gradient(node, out, k, r, weight * q[k], back, v_gradient);
        }
        for (Index j = node.n_dims - 1; j >= 0; j--) {  // own scales first: parents' are tied to them
            const bool parent = j < node.n_parents, free = fabs(node.log_scale(j)) < real(LOG_LIMIT);
            real shift = -v_gradient[j] * exp(-node.log_scale(j));
            real scale = -v_gradient[j] * node.v[j] - (parent ? 0 : weight);
            out.offset[(node.first_dim + j) * n_rows + node.row] = shift;
            out.record(node, node.dim(j, ROW), shift);
            out.record(node, node.dim(j, ROW) + 1, free ? scale : 0, parent);
        }
    }
}
