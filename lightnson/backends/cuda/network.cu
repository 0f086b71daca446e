// The rest of a training step, one thread for each entry. Plain twins: ReferenceBackend.

// `keep` and `residual` may be null.
KERNEL activate(
    real *z, const real *bias, const real *keep, const real *residual, real *out, Index height,
    Index n
) {
    FOR_EACH(i, height * n) {
        real x = z[i] + bias[i / n], sigmoid = 1 / (1 + exp(-x));
        real kept = keep ? keep[i] * sigmoid : sigmoid;
        out[i] = residual ? residual[i] + x * kept : x * kept;
        z[i] = kept * (1 + x * (1 - sigmoid));
    }
}

// `squares` points at the gradient's squared length, so the host need not wait for it.
KERNEL update(
    real *values, const real *gradient, real *first_moment, real *second_moment, real *average,
    const double *segments, Index n_segments, const real *squares, real rate, real max_norm,
    real averaging, real first_unbias, real second_unbias
) {
    if (*squares - *squares != 0) return;  // it is infinite or NaN
    const real clip = max_norm / fmax(sqrt(*squares), max_norm);
    for (const double *segment = segments; segment < segments + 4 * n_segments; segment += 4) {
        const Index start = Index(segment[0]), size = Index(segment[1]) - start;
        const real own_rate = rate * real(segment[2]), decay = real(segment[3]);
        FOR_EACH(place, size) {
            const Index i = start + place;
            real g = clip * gradient[i];
            real first = first_moment[i] += real(1 - BETA1) * (g - first_moment[i]);
            real second = second_moment[i] += real(1 - BETA2) * (g * g - second_moment[i]);
            real direction = first_unbias * first / (sqrt(second_unbias * second) + real(EPSILON));
            real value = values[i] += own_rate * (direction - decay * values[i]);
            average[i] += averaging * (value - average[i]);
        }
    }
}

// Keys whose order is a random permutation. This is SplitMix64, which never repeats one.
KERNEL random_keys(Index seed, Index n, Index *keys) {
    FOR_EACH(i, n) {
        unsigned long long key = seed + 0x9e3779b97f4a7c15ULL * (i + 1);
        key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9ULL;
        key = (key ^ key >> 27) * 0x94d049bb133111ebULL;
        keys[i] = Index(key ^ key >> 31);
    }
}

// Copies n of `total` rows: features (total, F), outputs (D, total) and weights (total).
KERNEL gather(
    const real *features, const real *y, const real *weights, Index total, const Index *rows,
    Index n, Index n_features, Index n_outputs, real *features_out, real *y_out, real *weights_out
) {
    FOR_EACH(i, n * n_features)
        features_out[i] = features[rows[i / n_features] * n_features + i % n_features];
    FOR_EACH(i, n_outputs * n) y_out[i] = y[i / n * total + rows[i % n]];
    FOR_EACH(i, n) weights_out[i] = weights[rows[i]];
}
