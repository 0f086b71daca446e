// Points in the user's units. Plain twin: Backend.unmap.

// Spline.inverse, for knots that each hold their z, w and slope.
HELPER double unbent(const double *knots, Index count, double z) {
    for (Index span = count - 1; span > 1; span -= span / 2) {
        if (knots[3 * (span / 2)] < z) knots += 3 * (span / 2);
    }
    const double z0 = knots[0], w0 = knots[1], left = knots[2];
    const double z1 = knots[3], w1 = knots[4], right = knots[5];
    if (z < z0) return w0 + left * (z - z0);
    if (z > z1) return w1 + right * (z - z1);
    const double below = z - z0, above = z1 - z;
    const double weighed = below * ((w1 - w0) * below + left * (z1 - z0) * above);
    const double rest = above * ((w1 - w0) * above + right * (z1 - z0) * below);
    return w0 + (w1 - w0) * weighed / (weighed + rest);
}

// Writes y (n, D, M) for z (D, n, M). The table has a row of `width` numbers for each output.
KERNEL unmap(const double *table, Index width, const real *z, Index n_outputs, Index n, Index m,
             double *y) {
    FOR_EACH(i, n_outputs * n * m) {
        const Index j = i / m / n, row = i / m % n;
        const double *curve = table + width * j;
        const Index count = (Index)curve[N_KNOTS];
        const double w = count ? unbent(curve + KNOTS, count, z[i]) : z[i];
        const double value = curve[CENTRE] + curve[SCALE] * w;  // NaN stays NaN
        y[(row * n_outputs + j) * m + i % m] =
            value < curve[LOWEST] ? curve[LOWEST] : value > curve[HIGHEST] ? curve[HIGHEST] : value;
    }
}
