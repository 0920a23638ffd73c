// The kernels for sums and copies, which are loaded when a device opens. mod.rs defines these names before
// this file:
//
//   IS_COPY    whether the kernel copies or sums
//   T          the type of an element. For a copy, any type of the right size
//   WIDTH      the elements that a thread sums at once
//   BATCH      the elements that a thread copies at once, if the grid has fewer threads than elements

// The axes of N views, from innermost to outermost. `Axes` in mod.rs has the same layout.
template <int N> struct Axes {
    u64 rank;
    u64 extents[8];
    u64 strides[8][N];
};

// The operands and settings of a sum. `Terms` in mod.rs has the same layout.
struct Terms {
    void *views[4]; // The output, then the inputs.
    Number start, floor;
    int inputs;
    int accumulate;
};

template <int N> INLINE void locate(const Axes<N> &axes, u64 index, u64 (&offsets)[N]) {
    for (int view = 0; view < N; view++) offsets[view] = 0;
#pragma unroll 1
    for (unsigned axis = 0; axis < axes.rank; axis++) {
        u64 position = axis + 1 < axes.rank ? divide(index, axes.extents[axis]) : index;
        for (int view = 0; view < N; view++) offsets[view] += position * axes.strides[axis][view];
    }
}

#if !IS_COPY
extern "C" __global__ void KERNEL(Terms terms, const __grid_constant__ Axes<4> axes, u64 count) {
    typedef Packet<T, WIDTH> P;
    const T::Wide start = terms.start.as<T::Wide>(), floor = terms.floor.as<T::Wide>();
    wait_for_predecessors();
    for (u64 index = first_index(); index < count; index += index_step()) {
        u64 offsets[4];
        locate(axes, index, offsets);
        T::Wide sums[WIDTH];
        for (int i = 0; i < WIDTH; i++) sums[i] = start;
#pragma unroll
        for (int view = 1; view < 4; view++) {
            if (view > terms.inputs) break;
            P input = ((const P *)terms.views[view])[offsets[view]];
            for (int i = 0; i < WIDTH; i++) sums[i] += input.elements[i].get();
        }
        for (int i = 0; i < WIDTH; i++) sums[i] = sums[i] < floor ? floor : sums[i];
        P *output = (P *)terms.views[0] + offsets[0], result;
        if (terms.accumulate) {
            result = *output;
            for (int i = 0; i < WIDTH; i++) sums[i] += result.elements[i].get();
        }
        for (int i = 0; i < WIDTH; i++) result.elements[i].set(sums[i]);
        *output = result;
    }
}
#else
extern "C" __global__ void KERNEL(T *to, const T *from, const __grid_constant__ Axes<2> axes, u64 first, u64 end) {
    wait_for_predecessors();
    // All loads of a batch are in flight at once.
    for (u64 start = first + first_index(); start < end; start += BATCH * index_step()) {
        u64 offsets[BATCH][2];
        T values[BATCH];
        EACH(i, BATCH) {
            if (start + i * index_step() >= end) break;
            locate(axes, start + i * index_step(), offsets[i]);
            values[i] = from[offsets[i][1]];
        }
        EACH(i, BATCH) if (start + i * index_step() < end) to[offsets[i][0]] = values[i];
    }
}
#endif
