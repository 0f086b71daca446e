// The canonical node's forward steps, for one point. Plain twin: reference._Mixture.
//
// Neighbouring threads take neighbouring points, so the batch-last arrays are read coalesced.

// The first parameters of every kernel that walks nodes: the tables, theta, and y (D, n, M).
// `limits` may be null.
#define PROBLEM_PARAMETERS                                                                   \
    const Index *nodes, const Index *dims, const real *frame, const Index *source,           \
        const real *gain, const Index *domains, const real *numbers, const real *limits,     \
        Index family, Index most_kernels, Index most_dims, const real *bias,                 \
        const real *predicted, const real *offset, real *y, Index n_rows, Index per_row,     \
        real *scratch
#define PROBLEM                                                                              \
    Problem {                                                                                \
        nodes, dims, frame, source, gain, domains, numbers, limits, family, most_kernels,    \
            most_dims, bias, predicted, offset, y, n_rows, per_row, scratch                  \
    }

struct Problem {
    const Index *nodes, *dims;
    const real *frame;
    const Index *source;
    const real *gain;
    const Index *domains;
    const real *numbers, *limits;
    Index family, most_kernels, most_dims;
    const real *bias, *predicted, *offset;
    real *y;
    Index n_rows, per_row;
    real *scratch;

    HELPER Index n_points() const { return n_rows * per_row; }
    HELPER Index node(Index index, int column) const { return nodes[4 * index + column]; }
};

// An array whose entries lie `stride` apart, with those of neighbouring threads between them.
struct Slots {
    real *first;
    Index stride;

    HELPER real &operator[](Index i) const { return first[i * stride]; }
    HELPER Slots after(Index size) const { return Slots{first + size * stride, stride}; }

    // Makes the first `size` log weights sum to one, and returns the log of their old sum.
    HELPER real normalize(Index size) const {
        const Slots &logs = *this;
        real peak = logs[0], mass = 0;
        for (Index k = 1; k < size; k++) peak = fmax(peak, logs[k]);
        for (Index k = 0; k < size; k++) mass += exp(logs[k] - peak);
        const real log_mass = log(mass);
        for (Index k = 0; k < size; k++) logs[k] = (logs[k] - peak) - log_mass;
        return peak + log_mass;
    }
};

// One kernel in one dimension.
struct Kernel {
    real centre, followed, log_bandwidth;  // `followed` is how far the links move the centre

    HELPER real standardised(real v) const {
        return clamp((v - centre - followed) * exp(-log_bandwidth), real(FARTHEST));
    }
};

// A node's parameters at one point. `v` holds its dimensions' values, once they are known.
struct Node {
    const Problem p;
    const Index point, row, first_dim, first_row, n_parents, n_dims, n_kernels;
    const Slots v;

    HELPER Node(const Problem &problem, Index node, Index at, Slots values)
        : p(problem), point(at), row(at / p.per_row),
          first_dim(p.node(node, FIRST_DIM)), first_row(p.node(node, FIRST_ROW)),
          n_parents(p.node(node, FIRST_OWN) - first_dim),
          n_dims(p.node(node + 1, FIRST_DIM) - first_dim), n_kernels(p.node(node, N_KERNELS)),
          v(values) {}

    HELPER Index dim(Index j, int column) const { return p.dims[5 * (first_dim + j) + column]; }
    HELPER Index first_link(Index j) const { return dim(j, FIRST_LINK) - first_dim; }
    HELPER Index centre_row(Index j, Index k) const { return dim(j, ROW) + 2 + k; }
    HELPER Index slope_row(Index j, Index k, Index i) const {
        return centre_row(j, k) + (2 + i - first_link(j)) * n_kernels;
    }
    // Where dimension j of this point stands in an array like y.
    HELPER Index place(Index j) const { return dim(j, OUTPUT) * p.n_points() + point; }

    HELPER real parameter(Index r) const {
        Index from = p.source[r];
        return from < 0 ? p.bias[r] : p.bias[r] + p.gain[r] * p.predicted[from * p.n_rows + row];
    }
    HELPER real diagonal(Index j) const { return p.frame[dim(j, FRAME) + j]; }
    HELPER real log_scale(Index j) const {
        return clamp(parameter(dim(j, ROW) + 1), real(LOG_LIMIT));
    }
    HELPER real deviation(Index j, Index k) const { return v[j] - parameter(centre_row(j, k)); }

    HELPER Domain domain(Index j) const {
        const Index output = dim(j, OUTPUT), *entry = p.domains + 3 * output;
        const real *numbers = p.numbers + entry[FIRST_NUMBER];
        Domain found{entry[KIND], entry[COUNT], numbers, numbers[0], numbers[1]};
        if (p.limits) {
            found.low = fmax(found.low, p.limits[2 * output * p.n_rows + row]);
            found.high = fmin(found.high, p.limits[(2 * output + 1) * p.n_rows + row]);
        }
        return found;
    }

    // Whether dimension j is an own output with a domain or with limits.
    HELPER bool confined(Index j) const {
        return j >= n_parents && (p.limits || p.domains[3 * dim(j, OUTPUT) + KIND] != PLAIN);
    }

    // What the frame reads of dimension j.
    HELPER real seen(Index j) const {
        const real value = p.y[place(j)];
        if (j < n_parents) return domain(j).view(value, dim(j, VIEW));
        return value != value && confined(j) ? 0 : value;
    }

    // Dimension j before its scaling, counting the node's first `stop` values.
    HELPER real framed(Index j, Index stop) const {
        real value = -p.offset[(first_dim + j) * p.n_rows + row] - parameter(dim(j, ROW));
        const real *entries = p.frame + dim(j, FRAME);
        for (Index i = 0; i < stop; i++)
            if (entries[i] != 0) value += entries[i] * seen(i);
        return value;
    }

    HELPER Kernel kernel(Index j, Index k) const {
        real followed = 0;
        for (Index i = first_link(j); i < j; i++)
            followed += parameter(slope_row(j, k, i)) * deviation(i, k);
        real log_bandwidth = clamp(parameter(centre_row(j, k) + n_kernels), real(LOG_LIMIT));
        return Kernel{parameter(centre_row(j, k)), followed, log_bandwidth};
    }

    // What v[j] is to hold.
    HELPER real value(Index j) const {
        return framed(j, j < n_parents ? n_parents : j + 1) * exp(-log_scale(j));
    }

    // The log of kernel k's density in dimension j, in the units of v: a factor of Eq. 21.
    HELPER Term term(Index j, Index k) const {
        const Kernel at = kernel(j, k);
        const real u = at.standardised(v[j]);
        if (!confined(j)) return Term{log_density(p.family, u) - at.log_bandwidth, score(p.family, u), 1};
        const real jacobian = log_jacobian(j, j + 1), c = exp(jacobian - at.log_bandwidth);
        return domain(j).term(p.family, p.y[place(j)], k, n_kernels, u, c) - Term{jacobian, 0, 0};
    }

    // log |dv / dy| over these own dimensions.
    HELPER real log_jacobian(Index start, Index stop) const {
        real sum = 0;
        for (Index j = start; j < stop; j++) sum += log(diagonal(j)) - log_scale(j);
        return sum;
    }
};

// A node that one thread walks alone. It takes most_dims + most_kernels slots of scratch memory,
// which is why nothing limits a node's size.
struct Walk : Node {
    const Slots log_weights;

    // Starts from the joint mixture's weights.
    HELPER Walk(const Problem &problem, Index node, Index at)
        : Node(problem, node, at, Slots{problem.scratch + thread_index(), thread_count()}),
          log_weights(v.after(p.most_dims)) {
        for (Index k = 0; k < n_kernels; k++) log_weights[k] = parameter(first_row + k);
    }

    // Multiplies each weight by its kernel's density in these dimensions (Eq. 21), makes the
    // weights sum to one, and returns the log of their old sum.
    HELPER real absorb(Index start, Index stop) const {
        for (Index j = start; j < stop; j++) {
            v[j] = value(j);
            for (Index k = 0; k < n_kernels; k++) log_weights[k] += term(j, k).value;
        }
        return log_weights.normalize(n_kernels);
    }

    // Absorbs own outputs, and returns their log density in the units of y: Eq. 22.
    HELPER real log_prob(Index start, Index stop) const {
        return absorb(start, stop) + log_jacobian(start, stop);
    }
};
