// Sums and copies, which are loaded with the device. They follow elements.cuh.

// Axes from innermost to outermost, for N views. `Axes` in gpu.rs has the same layout.
template <int N> struct Axes {
    u64 rank;
    u64 extents[8];
    u64 strides[8][N];
};

// `Terms` in gpu.rs has the same layout.
struct Terms {
    void *views[4]; // The output, then the inputs.
    double start;
    int inputs;
    int relu;
    int accumulate;
};

template <int N> __device__ void locate(const Axes<N> &axes, u64 index, u64 (&offsets)[N]) {
    for (int view = 0; view < N; view++) offsets[view] = 0;
#pragma unroll
    for (int axis = 0; axis < 8; axis++) {
        if (axis == axes.rank) break;
        u64 position = axis + 1 < axes.rank ? divide(index, axes.extents[axis]) : index;
        for (int view = 0; view < N; view++) offsets[view] += position * axes.strides[axis][view];
    }
}

template <typename T, int WIDTH>
__device__ void combine(const Terms &terms, const Axes<4> &axes, u64 count) {
    typedef Packet<T, WIDTH> P;
    follow_predecessors();
    for (u64 index = first_index(); index < count; index += index_step()) {
        u64 offsets[4];
        locate(axes, index, offsets);
        typename T::Wide sums[WIDTH];
        for (int i = 0; i < WIDTH; i++) sums[i] = terms.start;
#pragma unroll
        for (int view = 1; view < 4; view++) {
            if (view > terms.inputs) break;
            P input = ((const P *)terms.views[view])[offsets[view]];
            for (int i = 0; i < WIDTH; i++) sums[i] += input.elements[i].get();
        }
        if (terms.relu) {
            for (int i = 0; i < WIDTH; i++) sums[i] = sums[i] < 0.0f ? 0.0f : sums[i];
        }
        P *output = (P *)terms.views[0] + offsets[0], result;
        if (terms.accumulate) {
            result = *output;
            for (int i = 0; i < WIDTH; i++) sums[i] += result.elements[i].get();
        }
        for (int i = 0; i < WIDTH; i++) result.elements[i].set(sums[i]);
        *output = result;
    }
}

template <typename T>
__device__ void copy(T *to, const T *from, const Axes<2> &axes, u64 first, u64 end) {
    follow_predecessors();
    for (u64 index = first + first_index(); index < end; index += index_step()) {
        u64 offsets[2];
        locate(axes, index, offsets);
        to[offsets[0]] = from[offsets[1]];
    }
}

#define COMBINE(T, WIDTH)                                                                   \
    extern "C" __global__ void combine_##T##x##WIDTH(Terms terms, Axes<4> axes, u64 count) { \
        combine<T, WIDTH>(terms, axes, count);                                              \
    }
COMBINE(f32, 1)
COMBINE(f32, 4)
COMBINE(f16, 1)
COMBINE(f16, 8)
COMBINE(bf16, 1)
COMBINE(bf16, 8)
COMBINE(f64, 1)
COMBINE(f64, 2)
COMBINE(i64, 1)
COMBINE(i64, 2)

#define COPY(BYTES, T)                                                                            \
    extern "C" __global__ void copy_##BYTES(T *to, const T *from, Axes<2> axes, u64 first, u64 end) { \
        copy(to, from, axes, first, end);                                                         \
    }
COPY(2, unsigned short)
COPY(4, unsigned)
COPY(8, u64)
COPY(16, uint4)
