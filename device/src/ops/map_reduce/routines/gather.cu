// Picks elements of type T by index, with one thread for each output.

// `Params` in gather.rs has the same layout.
struct Params {
    const T *source;
    const U *indices;
    T *output;
    u64 extent, stride, accumulate, count, rank;
    struct {
        u64 extent, output, source, indices;
    } axes[8];
};

extern "C" __global__ void KERNEL(const __grid_constant__ Params params) {
    wait_for_predecessors();
    for (u64 index = first_index(); index < params.count; index += index_step()) {
        u64 rest = index, output = 0, source = 0, indices = 0;
        for (int axis = 0; axis < params.rank; axis++) {
            u64 position = divide(rest, params.axes[axis].extent);
            output += position * params.axes[axis].output;
            source += position * params.axes[axis].source;
            indices += position * params.axes[axis].indices;
        }
        long long given = params.indices[indices].get();
        u64 picked = given < 0 ? given + params.extent : given;
        T value;
        if (picked < params.extent) {
            value = params.source[source + picked * params.stride];
        } else {
            value.set(Exact<T>::IS_FLOAT ? __int_as_float(0x7fc00000) : 0.0f);
        }
        if (Exact<T>::IS_FLOAT && params.accumulate) value.set(value.get() + params.output[output].get());
        params.output[output] = value;
    }
}
