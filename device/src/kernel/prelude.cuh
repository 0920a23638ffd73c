// Every built-in kernel starts with this file. No kernel includes a header, because NVRTC from a wheel finds
// none. The kernel layer defines KERNEL, which is the name that the kernel's function must have.

typedef unsigned long long u64;

// Unless everything is inlined and unrolled, packets end up in local memory.
#define INLINE __device__ __forceinline__
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; i++)

// A kernel whose parameters are all tables can run several tasks in one launch, one in each layer of its grid.
// The kernel layer defines TABLE_ROWS, which is one unless the kernel is compiled for such launches.
template <typename P> struct TaskTable {
    P rows[TABLE_ROWS];
    INLINE const P &own() const { return rows[TABLE_ROWS > 1 ? blockIdx.z : 0]; }
};
#define TABLE(...) const __grid_constant__ TaskTable<__VA_ARGS__>

// Each dtype has a struct, whose `Wide` is the type in which it is computed.
struct f32 {
    typedef float Wide;
    float bits;
    __device__ float get() const { return bits; }
    __device__ void set(float value) { bits = value; }
};

struct f16 {
    typedef float Wide;
    unsigned short bits;
    __device__ float get() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
    __device__ void set(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
};

// This rounds with integer arithmetic, since GPUs before Ampere have no instruction for the conversion.
struct bf16 {
    typedef float Wide;
    unsigned short bits;
    __device__ float get() const { return __uint_as_float((unsigned)bits << 16); }
    __device__ void set(float value) {
        unsigned wide = __float_as_uint(value);
        bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
};

struct f64 {
    typedef double Wide;
    double bits;
    __device__ double get() const { return bits; }
    __device__ void set(double value) { bits = value; }
};

// A float is stored as an integer by truncating and saturating it, and NaN becomes zero. An integer of 64 bits is
// stored by keeping its lowest bits.
template <typename S> struct Integer {
    typedef double Wide;
    static constexpr bool IS_SIGNED = (S)-1 < 1;
    static constexpr S HIGHEST = (S)(~0ull >> (64 - 8 * sizeof(S) + IS_SIGNED)), LOWEST = (S)~HIGHEST;
    S bits;
    __device__ S get() const { return bits; }
    __device__ void set(long long value) { bits = (S)value; }
    __device__ void set(u64 value) { bits = (S)value; }
    template <typename R> __device__ void set(R value) {
        bits = value != value ? 0 : value <= (R)LOWEST ? LOWEST : value >= (R)HIGHEST ? HIGHEST : (S)value;
    }
};

typedef Integer<long long> i64;
typedef Integer<int> i32;
typedef Integer<short> i16;
typedef Integer<signed char> i8;
typedef Integer<u64> uint64;
typedef Integer<unsigned> u32;
typedef Integer<unsigned short> u16;
typedef Integer<unsigned char> u8;

struct boolean {
    unsigned char bits;
    __device__ int get() const { return bits != 0; }
    template <typename R> __device__ void set(R value) { bits = value != 0; }
};

// `Exact<T>::Type` holds every value of the dtype T.
template <typename T> struct Exact {
    typedef double Type;
    static constexpr bool IS_FLOAT = true;
};
template <typename S> struct Exact<Integer<S>> {
    typedef long long Type;
    static constexpr bool IS_FLOAT = false;
};
template <> struct Exact<uint64> {
    typedef u64 Type;
    static constexpr bool IS_FLOAT = false;
};
template <> struct Exact<boolean> : Exact<u8> {};

// A packet is the group of elements that one thread loads or stores at once.
template <typename T, int WIDTH> struct alignas(sizeof(T) * WIDTH < 16 ? sizeof(T) * WIDTH : 16) Packet {
    T elements[WIDTH];
};

__device__ u64 first_index() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ u64 index_step() { return (u64)gridDim.x * blockDim.x; }

// Divides `index` by `extent`, and returns the remainder. Division in 64 bits is several times slower,
// so only huge tensors pay for it.
__device__ u64 divide(u64 &index, u64 extent) {
    u64 whole = index;
    index = (whole | extent) >> 32 ? whole / extent : (unsigned)whole / (unsigned)extent;
    return whole - index * extent;
}

// divisor.rs has the same layout.
struct Divisor {
    unsigned value, multiplier, shift;

    // Divides `index`, which is below 2³¹, and returns the remainder.
    INLINE unsigned split(unsigned &index) const {
        unsigned whole = index;
        index = (u64)whole * multiplier >> shift;
        return whole - index * value;
    }
};

// Printed expressions use these functions, which C lacks. The maximum is NaN if either argument is NaN.
template <typename T> INLINE T neg(T a) { return -a; }
template <typename T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }

// In an expression of floats, the operations on bits convert their arguments to `i64` first.
template <typename R> INLINE long long bits_of(R a) {
    i64 whole;
    whole.set(a);
    return whole.bits;
}
INLINE u64 bits_of(u64 a) { return a; }
template <typename R> INLINE R shift_left(R a, R b) {
    return (u64)bits_of(b) < 64 ? (decltype(bits_of(a)))((u64)bits_of(a) << bits_of(b)) : 0;
}
template <typename R> INLINE R shift_right(R a, R b) {
    return (u64)bits_of(b) < 64 ? bits_of(a) >> bits_of(b) : bits_of(a) >> 63 >> 1;
}

// These are for integers of 64 bits, as in `expr/integer.rs`.
template <typename R> INLINE R whole_remainder(R a, R b) { return b == 0 || (b < 0 && b == (R)-1) ? 0 : a % b; }
template <typename R> INLINE R whole_quotient(R a, R b) {
    if (b == 0) return a == 0 ? 0 : a > 0 ? Integer<R>::HIGHEST : Integer<R>::LOWEST;
    return b < 0 && b == (R)-1 ? 0 - (u64)a : a / b;
}
template <typename R> INLINE R whole_power(R a, R b) {
    if (b < 0 && a != 1 && a != (R)-1) return a == 0 ? Integer<R>::HIGHEST : 0;
    u64 result = 1, factor = a;
    for (u64 rest = b; rest > 0; rest /= 2, factor *= factor) result *= rest % 2 ? factor : 1;
    return result;
}

// A number that an expression takes as a parameter. The host stores it in the type that is read.
struct Number {
    u64 bits;
    template <typename T> INLINE T as() const {
        if constexpr ((T)0.5 == 0) return (T)bits;
        else return sizeof(T) == 8 ? (T)__longlong_as_double(bits) : (T)__uint_as_float((unsigned)bits);
    }
};

// With dependent launch, a kernel may start before its predecessors have finished. It waits for them before it
// touches memory. It may then release its own successors, which start in turn and wait until it has finished.
INLINE void wait_without_releasing() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void release_successors() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

INLINE void wait_for_predecessors() {
    wait_without_releasing();
    release_successors();
}
