// Points in the user's units. Plain twin: Backend.unmap.

// NaN stays NaN.
HELPER double clip(double x, double low, double high) { return x < low ? low : x > high ? high : x; }

// The square of how far along one half of a taper a stretched point lies.
HELPER double unstretched(double part, double growth) {
    part = clip(part, 0, 1 + growth / 2);
    const double way = 2 * part / (1 + sqrt(1 + 2 * growth * part));
    return way * way;
}

// Writes y (n, D, M) for z (D, n, M).
KERNEL unmap(const double *table, const real *z, Index n_outputs, Index n, Index m, double *y) {
    FOR_EACH(i, n_outputs * n * m) {
        const Index j = i / m / n, row = i / m % n;
        const double *curve = table + CURVE_SIZE * j;
        double w = z[i];
        if (curve[TAPER_LENGTH] != 0) {
            const double length = curve[TAPER_LENGTH], growth = curve[TAPER_GROWTH];
            const double stretched = (w - curve[TAPER_START]) / length;
            const double to_fall = unstretched(2 + growth - stretched, growth);
            w -= length * growth / 2 * (unstretched(stretched, growth) + 1 - to_fall);
        }
        if (curve[SKEW_SCALE] != 0) {
            const double bent = w * curve[SKEW_SCALE] + curve[SKEW_SHIFT];
            const double inside = clip(bent, curve[SKEW_LOW], curve[SKEW_HIGH]);
            w = sinh(inside) + cosh(inside) * (bent - inside);
        }
        y[(row * n_outputs + j) * m + i % m] =
            clip(curve[CENTRE] + curve[SCALE] * w, curve[LOWEST], curve[HIGHEST]);
    }
}
