// The kernels for sums and copies, which are loaded when a device opens. mod.rs defines these names before
// this file:
//
//   IS_COPY    whether the kernel copies or sums
//   T          the type of an element. For a copy, any type of the right size
//   WIDTH      the elements that a thread sums at once

// The axes of N views, from innermost to outermost. `Axes` in axes.rs has the same layout.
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

template <int N> __device__ void locate(const Axes<N> &axes, u64 index, u64 (&offsets)[N]) {
    for (int view = 0; view < N; view++) offsets[view] = 0;
#pragma unroll
    for (int axis = 0; axis < 8; axis++) {
        if (axis == axes.rank) break;
        u64 position = axis + 1 < axes.rank ? divide(index, axes.extents[axis]) : index;
        for (int view = 0; view < N; view++) offsets[view] += position * axes.strides[axis][view];
    }
}

#if !IS_COPY
extern "C" __global__ void KERNEL(TABLE(Terms) all_terms, TABLE(Axes<4>) all_axes, TABLE(u64) counts) {
    const Terms &terms = all_terms.own();
    const Axes<4> &axes = all_axes.own();
    const u64 count = counts.own();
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
// The views of a copy and the range of its elements. `Ends` in mod.rs has the same layout.
struct Ends {
    T *to;
    const T *from;
    u64 first, end;
};

extern "C" __global__ void KERNEL(TABLE(Ends) ends, TABLE(Axes<2>) all_axes, TABLE(SmallAxes) all_small) {
    const auto [to, from, first, end] = ends.own();
    const Axes<2> &axes = all_axes.own();
    const SmallAxes &small = all_small.own();
    wait_for_predecessors();
    // The small axes have no rank if the copy is too large for them.
    if (small.rank > 0) return copy_small<false>(to, from, small, first + first_index(), index_step(), end);
    for (u64 index = first + first_index(); index < end; index += index_step()) {
        u64 offsets[2];
        locate(axes, index, offsets);
        to[offsets[0]] = from[offsets[1]];
    }
}
#endif
