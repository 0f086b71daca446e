// The two ends of a training step. Plain twins: Backend.begin_step and Backend.end_step.
//
// The step's number is read from the device, so one captured graph serves every step.

// The block has features (capacity, F), outputs (D, capacity) and weights (capacity).
KERNEL begin_step(
    const real *features, const real *y, const real *weights, Index capacity, const Index *order,
    const real *masks, const Index *draws, const double *steps,
    const Index *cursor, Index n, Index n_features, Index n_outputs, Index n_masks,
    real *features_out, real *y_out, real *weights_out, real *masks_out, double *step_out
) {
    const Index *draw = draws + DRAW_SIZE * *cursor;
    const Index *rows = order + draw[DRAW_FIRST_ROW], n_rows = draw[DRAW_N_ROWS];
    FOR_EACH(i, n * n_features) {
        features_out[i] = features[rows[i / n_features % n_rows] * n_features + i % n_features];
    }
    FOR_EACH(i, n_outputs * n) y_out[i] = y[i / n * capacity + rows[i % n % n_rows]];
    FOR_EACH(i, n) weights_out[i] = i < n_rows ? weights[rows[i]] : 0;
    FOR_EACH(i, n_masks) masks_out[i] = masks[draw[DRAW_MASK_START] + i];
    FOR_EACH(i, STEP_SIZE) step_out[i] = steps[STEP_SIZE * *cursor + i];
}

KERNEL end_step(const real *value, const real *squares, real *log, Index *cursor) {
    if (thread_index()) return;
    log[2 * *cursor] = *value;
    log[2 * *cursor + 1] = *squares;
    *cursor += 1;
}
