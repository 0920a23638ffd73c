// One line of one view.
template <typename E> struct Line {
    E *start;
    u64 step;

    INLINE E &operator[](u64 index) const { return start[index * step]; }
};

// `Lines` in lines.rs has the same layout.
template <int N> struct Lines {
    void *addresses[N];
    u64 steps[N], count, rank, extents[8], strides[8][N];

    template <typename E> INLINE Line<E> at(int view, u64 line) const {
        u64 offset = 0;
        for (int axis = 0; axis < rank; axis++) offset += divide(line, extents[axis]) * strides[axis][view];
        return {(E *)addresses[view] + offset, steps[view]};
    }
};

// A signed overflow is undefined, so integers are added and multiplied as unsigned ones.
template <bool IS_FLOAT> struct Accumulator {
    typedef double Type;
};
template <> struct Accumulator<false> {
    typedef u64 Type;
};
typedef Accumulator<Exact<T>::IS_FLOAT>::Type Total;

