// A process's similarities. Plain twin: backends/similarity.py.

// Writes out (n, M), for rows (2, n, V) and points (2, V, M).
KERNEL similarity(const double *rows, const double *points, const double *variances, Index n,
                  Index n_views, Index m, double *out) {
    FOR_EACH(i, n * m) {
        double lengths[2];
        for (int term = 0; term < 2; term++) {
            const double *row = rows + (term * n + i / m) * n_views;
            const double *point = points + term * n_views * m + i % m;
            double squares = 0;
            for (Index view = 0; view < n_views; view++) {
                const double step = point[view * m] - row[view];
                squares += step * step;
            }
            lengths[term] = sqrt(squares);
        }
        out[i] = variances[0] * (1 + lengths[0]) * exp(-lengths[0]) + variances[1] * exp(-lengths[1]);
    }
}
