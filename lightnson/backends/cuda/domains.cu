// Terms and draws of outputs with a domain or with limits.
// Plain twins: families.Family and reference_domains.py. cpu/tails.py says what a tilt is.

constexpr real NARROW = sizeof(real) == 4 ? NARROW_SINGLE : NARROW_DOUBLE;
constexpr real PI = 3.141592653589793, LOG_2 = 0.6931471805599453;
constexpr int NEWTON_STEPS = sizeof(real) == 4 ? 3 : 5;

// The log of the mass above u >= 0.
SUBROUTINE real log_tail(Index family, real u, real tilt = 0) {
    if (family == GAUSSIAN)
        return log(erfcx((u + tilt) * real(0.7071067811865476)) / 2) - u * (tilt + u / 2);
    if (family == STUDENT_T) {
        const real root = sqrt(4 + u * u), gap = 4 / (root * (root + u));
        return 2 * log(gap) + log((3 - gap) / 4);
    }
    return family == LAPLACE ? -u - LOG_2 : -u - log1p(exp(-u));
}

HELPER real log_above(Index family, real u, real tilt = 0) {
    const real tail = log_tail(family, fabs(u), tilt);
    return u + tilt < 0 ? log1p(-exp(tail)) : tail;
}

// Undoes log_tail: in closed form, or by Newton's method from a close start.
HELPER real from_log_tail(Index family, real tail) {
    const real beyond_half = fmax(-tail - LOG_2, real(0));
    if (family == LAPLACE) return beyond_half;
    if (family != GAUSSIAN && family != STUDENT_T) return log1p(-exp(tail)) - tail;
    real u = sqrt(2 * beyond_half + 2 / PI) - sqrt(2 / PI);
    if (family == STUDENT_T) {  // its tail falls as 3 / u^4
        const real root = exp(fmin(beyond_half / 4, real(40)));
        u = real(1.5650845800732873) * (root - 1 / root);
    }
    for (int step = 0; step < NEWTON_STEPS; step++) {
        const real found = log_tail(family, u);
        // The tail over the density, within bounds that rounding might exceed.
        real ratio = fmin(exp(fmin(found - log_density(family, u), real(40))), real(1.5) + u);
        if (family == GAUSSIAN) ratio = fmin(ratio, 1 / u);
        u = fmax(u + (found - tail) * ratio, real(0));
    }
    return u;
}

// The log of a kernel's density or probability, and its derivatives. c is du/dy.
struct Term {
    real value, by_u, by_log_c;

    HELPER Term operator-(const Term &other) const {
        return Term{value - other.value, by_u - other.by_u, by_log_c - other.by_log_c};
    }
};

// The density at an end over the mass. Far out, rounding might exceed its bound.
HELPER real at_end(Index family, real end, real log_mass, real tilt) {
    const real log_ratio = log_density(family, end) - tilt * end - log_mass;
    return fmin(exp(fmin(log_ratio, real(50))), (2 + fabs(end + tilt)) / NARROW);
}

// The mass between u + c below and u + c above.
SUBROUTINE Term mass(Index family, real u, real c, real below, real above, real tilt = 0) {
    const real low = clamp(u + c * below, real(FARTHEST)), high = clamp(u + c * above, real(FARTHEST));
    const real middle = (low + high) / 2;
    const bool upper = middle + tilt > 0;  // the difference is taken in the nearer tail
    const real nearer = log_above(family, upper ? low : -high, fabs(tilt));
    const real gap = nearer - log_tail(family, upper ? high : -low, fabs(tilt));
    if (gap < NARROW) {
        const real slope = score(family, middle) - tilt;
        const real width = fmax(fmin(c * (above - below), real(2 * FARTHEST)), real(1e-30));
        const real value = log_density(family, middle) - tilt * middle + log(width);
        return Term{value, slope, 1 + slope * (middle - u)};
    }
    const real value = nearer + log1p(-exp(-gap));
    const real at_low = at_end(family, low, value, tilt), at_high = at_end(family, high, value, tilt);
    return Term{value, at_high - at_low, at_high * (high - u) - at_low * (low - u)};
}

HELPER real log_sum(real a, real b) { return fmax(a, b) + log1p(exp(-fabs(a - b))); }

// Turns a draw from the family into one between two ends, at the same level.
SUBROUTINE real confine(Index family, real draw, real low, real high) {
    low = clamp(low, real(FARTHEST)), high = clamp(high, real(FARTHEST));
    const real inside = mass(family, 0, 1, low, high).value;
    const real above = log_sum(log_above(family, high), log_above(family, draw) + inside);
    const real below = log_sum(log_above(family, -low), log_above(family, -draw) + inside);
    const real size = from_log_tail(family, fmin(fmin(above, below), -LOG_2));
    return fmin(fmax(above < below ? size : -size, low), high);
}

// The value that stands for a point, and the distances from that point to its cell's edges.
struct Cell {
    real value, below, above;
};

// One output in one row.
struct Domain {
    Index kind, count;
    const real *numbers;
    real low, high;  // what the walls and the limits allow

    HELPER real view(real z, Index index) const {
        if (kind == CIRCLE) return index ? sinpi(z / PI) : cospi(z / PI);
        if (kind != CLASSES) return z;
        return numbers[2 + index * count + Index(fmin(fmax(z, real(0)), real(count - 1)))];
    }

    HELPER Cell cell(real z) const {
        const real *starts = numbers + 2, *origins = starts + count + 1, *steps = origins + count;
        Index piece = 0;
        for (Index left = count; left > 1; left -= left / 2)  // a binary search
            if (!(starts[piece + left / 2] > z)) piece += left / 2;
        const real step = steps[piece];
        if (step == 0) return Cell{z, 0, 0};
        const real value = origins[piece] + step * rint((z - origins[piece]) / step);
        const real below = fmax(starts[piece] - z, value - z - step / 2);
        return Cell{value, below, fmin(starts[piece + 1] - z, value - z + step / 2)};
    }

    HELPER static bool open(real low, real high) { return fmin(-low, high) > real(WHOLE); }

    // The term of kernel k. Where y is NaN, u is that of 0.
    SUBROUTINE Term term(Index family, real y, Index k, Index n_kernels, real u, real c) const {
        if (kind == CLASSES)
            return Term{fabs(y - k * count / n_kernels) > real(0.5) ? real(OTHER_CLASS) : 0, 0, 0};
        if (kind == CIRCLE) {
            if (y != y) return Term{0, 0, 0};
            const real wrapped = clamp(u - 2 * PI * c * rint(u / (2 * PI * c)), PI * c);
            const real slope = score(family, wrapped);
            const Term inside = mass(family, 0, c, -PI, PI);
            const real value = log_density(family, wrapped) + log(c) - inside.value;
            return Term{value, slope, 1 + slope * (wrapped - u) - inside.by_log_c};
        }
        const real origin = y == y ? y : 0;
        const Cell seen = y == y ? cell(y) : Cell{0, low, high};
        const real to_low = numbers[0] - origin, to_high = numbers[1] - origin;
        real tilt = 0;
        if (family == GAUSSIAN && fmax(u + c * to_low, -u - c * to_high) > 0) {
            const real to_wall = clamp(c * (u + c * to_low > 0 ? to_low : to_high), real(FARTHEST));
            tilt = u + to_wall, u = -to_wall;
        }
        const Term found =
            seen.below < seen.above
                ? mass(family, u, c, seen.below, seen.above, tilt)
                : Term{log_density(family, u) - tilt * u + log(c), score(family, u) - tilt, 1};
        if (open(numbers[0], numbers[1])) return found;
        return found - mass(family, u, c, to_low, to_high, tilt);
    }

    // The value that kernel k draws.
    HELPER real draw(
        Index family, Index k, Index n_kernels, real centre, real bandwidth, real noise
    ) const {
        if (kind == CLASSES) return real(k * count / n_kernels);
        if (kind == CIRCLE) {
            const real y = centre + bandwidth * confine(family, noise, -PI / bandwidth, PI / bandwidth);
            return y - 2 * PI * rint(y / (2 * PI));
        }
        if (!open(low, high))
            noise = confine(family, noise, (low - centre) / bandwidth, (high - centre) / bandwidth);
        const real y = fmin(fmax(centre + bandwidth * noise, low), high);
        const real inset = fmin(real(INSET) * (1 + fabs(y)), (high - low) / 4);
        return cell(fmin(fmax(y, low + inset), high - inset)).value;
    }
};
