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

// Turns the derivative that `activate` left into the gradient of z.
KERNEL multiply(real *slope, const real *upstream, Index size) {
    FOR_EACH(i, size) slope[i] *= upstream[i];
}

KERNEL add(const real *source, real *target, Index size) {
    FOR_EACH(i, size) target[i] += source[i];
}

// Copies rows of length n, from the places `from` to the places `to`. Null means 0, 1, 2, ...
KERNEL copy_rows(
    const real *source, const Index *from, real *target, const Index *to, Index n_rows, Index n
) {
    FOR_EACH(i, n_rows * n) {
        const Index row = i / n, column = i % n;
        target[(to ? to[row] : row) * n + column] = source[(from ? from[row] : row) * n + column];
    }
}

// `squares` points at the gradient's squared length, so the host need not wait for it.
KERNEL update(
    real *values, const real *gradient, real *first_moment, real *second_moment, real *average,
    const double *segments, Index n_segments, const real *squares, const double *step
) {
    if (*squares - *squares != 0) return;  // it is infinite or NaN
    const real rate = step[STEP_RATE], max_norm = step[STEP_MAX_NORM];
    const real averaging = step[STEP_AVERAGING];
    const real first_unbias = step[STEP_FIRST_UNBIAS], second_unbias = step[STEP_SECOND_UNBIAS];
    const real clip = max_norm / fmax(sqrt(*squares), max_norm);
    const double *last = segments + 4 * (n_segments - 1);
    FOR_EACH(i, Index(last[1])) {
        const double *segment = segments;  // (start, stop, factor on the rate, weight decay)
        while (i >= Index(segment[1])) segment += 4;
        const real own_rate = rate * real(segment[2]), decay = real(segment[3]);
        real g = clip * gradient[i];
        real first = first_moment[i] += real(1 - BETA1) * (g - first_moment[i]);
        real second = second_moment[i] += real(1 - BETA2) * (g * g - second_moment[i]);
        real direction = first_unbias * first / (sqrt(second_unbias * second) + real(EPSILON));
        real value = values[i] += own_rate * (direction - decay * values[i]);
        average[i] += averaging * (value - average[i]);
    }
}
