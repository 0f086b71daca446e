// Types, the loop over threads, and the kernel families. Plain twin: families.py.
//
// runtime.py joins these files, and defines `real` and the constants of the Python modules.
// No kernel uses shared memory or atomics, so every run gives the same bits.

typedef long long Index;

#define KERNEL extern "C" __global__ void
#define HELPER __device__ __forceinline__
#define SUBROUTINE __device__ __noinline__  // too large to repeat in each caller

HELPER Index thread_index() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }
HELPER Index thread_count() { return Index(gridDim.x) * blockDim.x; }

#define FOR_EACH(i, count) for (Index i = thread_index(); i < (count); i += thread_count())

// NaN stays NaN, which fmin and fmax would not let it.
HELPER real clamp(real x, real limit) { return x > limit ? limit : x < -limit ? -limit : x; }

HELPER real log_density(Index family, real u) {
    if (family == GAUSSIAN) return real(-0.5) * u * u - real(0.9189385332046728);  // log(2 pi) / 2
    if (family == STUDENT_T)
        return real(-0.9808292530117262) - real(2.5) * log1p(real(0.25) * u * u);  // log(3 / 8)
    if (family == LAPLACE) return -fabs(u) - real(0.6931471805599453);
    return -fabs(u) - 2 * log1p(exp(-fabs(u)));
}

// The derivative of log_density.
HELPER real score(Index family, real u) {
    if (family == GAUSSIAN) return -u;
    if (family == STUDENT_T) return -5 * u / (4 + u * u);
    if (family == LAPLACE) return u > 0 ? real(-1) : u < 0 ? real(1) : u;
    return -tanh(real(0.5) * u);
}
