// What convolutions need beside cuBLAS, one thread for each result. Plain twins: ReferenceBackend.
// Maps are (channels, places, n).

// Writes features (n, n_features) batch last, in the order of `columns`.
KERNEL take_columns(
    const real *features, Index n, Index n_features, const Index *columns, Index n_columns,
    real *out
) {
    FOR_EACH(i, n_columns * n) out[i] = features[i % n * n_features + columns[i / n]];
}

#define STENCIL_SIZES Index n_taps, Index n_channels, Index n_places, Index n_outputs, Index n

// Writes what each tap of each of the outputs' places reads: (taps, channels, outputs, n).
KERNEL unfold(const real *maps, const Index *taps, real *out, STENCIL_SIZES) {
    FOR_EACH(i, n_taps * n_channels * n_outputs * n) {
        const Index row = i % n, output = i / n % n_outputs, term = i / n / n_outputs;
        const Index place = taps[output * n_taps + term / n_channels];
        out[i] = place < 0 ? 0 : maps[(term % n_channels * n_places + place) * n + row];
    }
}

// Sums, for each entry of the maps, the gradients of its copies in `unfold`'s result.
KERNEL fold(const real *unfolded, const Index *readers, real *out, Index add, STENCIL_SIZES) {
    FOR_EACH(i, n_channels * n_places * n) {
        const Index row = i % n, place = i / n % n_places, channel = i / n / n_places;
        real sum = add ? out[i] : 0;
        for (Index k = 0; k < n_taps; k++) {
            const Index reader = readers[place * n_taps + k];
            if (reader >= 0)
                sum += unfolded[((k * n_channels + channel) * n_outputs + reader) * n + row];
        }
        out[i] = sum;
    }
}

#define CONNECTION_PARAMETERS \
    const real *maps, const real *shared, const real *own, Index n_places, Index n_slots, \
    Index n_channels, Index n

KERNEL connect_forward(CONNECTION_PARAMETERS, real *out) {
    FOR_EACH(i, n_places * n_slots * n) {
        const Index row = i % n, slot = i / n % n_slots, place = i / n / n_slots;
        real sum = 0;
        for (Index c = 0; c < n_channels; c++) {
            const real weight = shared[slot * n_channels + c] + own[i / n * n_channels + c];
            sum += weight * maps[(c * n_places + place) * n + row];
        }
        out[i] = sum;
    }
}

KERNEL connect_backward(CONNECTION_PARAMETERS, const real *upstream, real *by_own, real *by_maps) {
    FOR_EACH(i, n_places * n_slots * n_channels) {
        const Index c = i % n_channels, place = i / n_channels / n_slots;
        real sum = 0;
        for (Index row = 0; row < n; row++)
            sum += upstream[i / n_channels * n + row] * maps[(c * n_places + place) * n + row];
        by_own[i] = sum;
    }
    FOR_EACH(i, n_channels * n_places * n) {
        const Index row = i % n, place = i / n % n_places, c = i / n / n_places;
        real sum = 0;
        for (Index slot = 0; slot < n_slots; slot++) {
            const Index at = place * n_slots + slot;
            const real weight = shared[slot * n_channels + c] + own[at * n_channels + c];
            sum += weight * upstream[at * n + row];
        }
        by_maps[i] = sum;
    }
}
