// Lets a C++ compiler read the .cu files, and runs a kernel's threads one after another.
#include <cmath>
#include <string>
#include <type_traits>
#include <utility>

using std::exp, std::fabs, std::fmax, std::fmin, std::log, std::log1p, std::rint;
using std::sqrt, std::tanh;

template <class T> T erfcx(T x) {
    const long double s = static_cast<long double>(x) * x;
    if (x < 100) return std::exp(s) * std::erfc(static_cast<long double>(x));
    return (1 - (0.5L - (0.75L - 1.875L / s) / s) / s) / (x * std::sqrt(M_PI));
}

#define cospi(x) decltype(x)(std::cos(M_PI * (x)))
#define sinpi(x) decltype(x)(std::sin(M_PI * (x)))

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__ inline

static thread_local struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

namespace on_host {

// NumPy's name for a parameter's type, with a star for a pointer, and const_ if it only reads.
template <class T> std::string name() {
    if constexpr (std::is_pointer_v<T>) {
        using Target = std::remove_pointer_t<T>;
        return (std::is_const_v<Target> ? "const_" : "") + name<Target>() + "*";
    } else return (std::is_floating_point_v<T> ? "float" : "int") + std::to_string(8 * sizeof(T));
}

template <class... A> std::string signature(void (*)(A...)) { return ((name<A>() + " ") + ...); }

template <class... A, size_t... I>
void call(void (*kernel)(A...), void **arguments, std::index_sequence<I...>) {
    kernel(*static_cast<A *>(arguments[I])...);
}

// Backwards, so that a thread which relied on earlier ones would be found out.
template <class... A> void launch(void (*kernel)(A...), unsigned grid, unsigned block, void **arguments) {
    gridDim.x = grid, blockDim.x = block;
    for (blockIdx.x = grid; blockIdx.x--;)
        for (threadIdx.x = block; threadIdx.x--;)
            call(kernel, arguments, std::index_sequence_for<A...>());
}

}  // namespace on_host

#define EXPORT(kernel)                                                                  \
    extern "C" const char *signature_##kernel() {                                       \
        static std::string text = on_host::signature(kernel);                           \
        return text.c_str();                                                            \
    }                                                                                   \
    extern "C" void launch_##kernel(unsigned grid, unsigned block, void **arguments) {  \
        on_host::launch(kernel, grid, block, arguments);                                \
    }
