// The density, one thread for each node and point. Plain twin: ReferenceBackend.log_prob.

// `chosen` is null for all the nodes.
KERNEL log_prob(PROBLEM_PARAMETERS, const Index *chosen, Index n_chosen, real *result) {
    const Problem problem = PROBLEM;
    FOR_EACH(i, n_chosen * problem.n_points()) {
        const Index which = i / problem.n_points();
        const Walk node(problem, chosen ? chosen[which] : which, i % problem.n_points());
        node.absorb(0, node.n_parents);
        result[i] = node.log_prob(node.n_parents, node.n_dims);
    }
}
