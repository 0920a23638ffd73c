// Picks elements of type T by index, with one thread for each output.

// `Frame` in gather.rs has the same layout.
struct Frame {
    const T *source;
    const long long *indices;
    T *output;
    u64 extent, stride, accumulate, count, rank;
    struct {
        u64 extent, output, source, indices;
    } axes[8];
};

extern "C" __global__ void KERNEL(const __grid_constant__ Frame frame) {
    wait_for_predecessors();
    for (u64 index = first_index(); index < frame.count; index += index_step()) {
        u64 rest = index, output = 0, source = 0, indices = 0;
        for (int axis = 0; axis < frame.rank; axis++) {
            u64 position = divide(rest, frame.axes[axis].extent);
            output += position * frame.axes[axis].output;
            source += position * frame.axes[axis].source;
            indices += position * frame.axes[axis].indices;
        }
        long long given = frame.indices[indices];
        u64 picked = given < 0 ? given + frame.extent : given;
        T value;
        if (picked < frame.extent) {
            value = frame.source[source + picked * frame.stride];
        } else {
            value.set(__int_as_float(0x7fc00000));
        }
        if (frame.accumulate) value.set(value.get() + frame.output[output].get());
        frame.output[output] = value;
    }
}
