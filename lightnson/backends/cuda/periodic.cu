// Periodic embeddings and their gradient. Plain twins: ReferenceBackend.

constexpr double TURN = 6.283185307179586;

#define WAVE_PARAMETERS \
    const real *features, Index row_step, Index input_step, Index n, Index n_inputs, \
    const real *frequency, const real *phase, const real *mix, const real *gain

// A thread for each input of each row.
KERNEL embed(WAVE_PARAMETERS, real *out) {
    FOR_EACH(item, n_inputs * n) {
        const Index i = item / n, row = item % n;
        const real x = features[row * row_step + i * input_step];
        real mixed[N_MIXED] = {};
        for (Index k = 0; k < N_WAVES; k++) {
            const Index wave = i * N_WAVES + k;
            const real cosine = cospi(2 * (frequency[wave] * x + phase[wave]));
            for (Index m = 0; m < N_MIXED; m++)
                mixed[m] += mix[(i * N_MIXED + m) * N_WAVES + k] * cosine;
        }
        for (Index m = 0; m < N_MIXED; m++) out[(i * N_MIXED + m) * n + row] = gain[i] * mixed[m];
    }
}

// A thread for each input of each row. It writes that row's share of each weight's gradient,
// batch last, and the caller sums the rows.
KERNEL embed_backward(
    WAVE_PARAMETERS, const real *upstream, real *by_frequency, real *by_phase, real *by_mix,
    real *by_gain
) {
    FOR_EACH(item, n_inputs * n) {
        const Index i = item / n, row = item % n;
        const real x = features[row * row_step + i * input_step];
        real for_gain = 0;
        for (Index k = 0; k < N_WAVES; k++) {
            const Index wave = i * N_WAVES + k;
            const real half_turns = 2 * (frequency[wave] * x + phase[wave]);
            const real cosine = cospi(half_turns);
            real for_wave = 0;
            for (Index m = 0; m < N_MIXED; m++) {
                const Index place = (i * N_MIXED + m) * N_WAVES + k;
                const real above = upstream[(i * N_MIXED + m) * n + row];
                by_mix[place * n + row] = gain[i] * above * cosine;
                for_wave += mix[place] * above;
            }
            const real for_phase = -real(TURN) * gain[i] * for_wave * sinpi(half_turns);
            by_phase[wave * n + row] = for_phase;
            by_frequency[wave * n + row] = for_phase * x;
            for_gain += for_wave * cosine;
        }
        by_gain[item] = for_gain;
    }
}
