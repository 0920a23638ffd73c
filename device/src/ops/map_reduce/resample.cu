// Resamples one or two axes of a tensor of type T, with one thread for each packet of the output. resample.rs
// defines these before this file:
//
//   RANK, WIDTH               the number of axes, and a packet's elements
//   TABLES                    the number of axes that are resampled
//   FIRST_AXIS, FIRST_TAPS    the first of those, counted from the innermost, and the inputs of each output
//   SECOND_AXIS, SECOND_TAPS  the same for the second

typedef T::Wide real;

struct Tap {
    unsigned offset;
    real weight;
    bool exists;
};

// resample.rs has the same layouts.
struct Table {
    const long long *indices;
    const float *weights;
    unsigned index_strides[2], weight_strides[2], input_extent, input_stride;

    INLINE Tap tap(unsigned tap, unsigned output) const {
        const u64 index = indices[tap * index_strides[0] + output * index_strides[1]];
        const real weight = weights[tap * weight_strides[0] + output * weight_strides[1]];
        return {(unsigned)index * input_stride, index < input_extent ? weight : __int_as_float(0x7fc00000),
                index < input_extent};
    }
};

struct Params {
    const T *input;
    T *output;
    Table tables[2];
    unsigned count, accumulate;
    struct {
        Divisor extent;
        unsigned input_stride, output_stride;
    } axes[8];
};

INLINE Packet<T, WIDTH> load(const T *from, bool exists) {
    Packet<T, WIDTH> packet = {};
    if (!exists) return packet;
    if constexpr (WIDTH > 1) *(uint4 *)&packet = *(const uint4 *)from;
    else packet.elements[0] = *from;
    return packet;
}

extern "C" __global__ void KERNEL(const __grid_constant__ Params params) {
    unsigned rest = first_index(), input = 0, output = 0, at[RANK];
    const bool is_wanted = rest < params.count;
    EACH(axis, RANK) {
        at[axis] = params.axes[axis].extent.split(rest);
        input += at[axis] * params.axes[axis].input_stride;
        output += at[axis] * params.axes[axis].output_stride;
    }
    wait_for_predecessors();
    if (!is_wanted) return;

    real sums[WIDTH];
    Packet<T, WIDTH> result = load(params.output + output, params.accumulate);
    EACH(i, WIDTH) sums[i] = result.elements[i].get();
#pragma unroll 4
    for (int outer = 0; outer < FIRST_TAPS; outer++) {
        const Tap first = params.tables[0].tap(outer, at[FIRST_AXIS]);
#pragma unroll 4
        for (int inner = 0; inner < SECOND_TAPS; inner++) {
            const Tap second = TABLES > 1 ? params.tables[1].tap(inner, at[SECOND_AXIS]) : Tap{0, 1, true};
            const Packet<T, WIDTH> packet =
                load(params.input + (input + first.offset + second.offset), first.exists & second.exists);
            EACH(i, WIDTH) sums[i] += first.weight * second.weight * packet.elements[i].get();
        }
    }
    EACH(i, WIDTH) result.elements[i].set(sums[i]);
    if constexpr (WIDTH > 1) *(uint4 *)(params.output + output) = *(const uint4 *)&result;
    else params.output[output] = result.elements[0];
}
