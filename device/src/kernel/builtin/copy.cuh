// What the copy kernels share. BATCH is the number of elements that a thread copies at once.

// The axes of a copy whose indices and offsets all fit 31 bits, which takes a tenth of the instructions to
// locate. `SmallAxes` in axes.rs has the same layout.
struct SmallAxes {
    unsigned rank;
    Divisor extents[8];
    unsigned strides[8][2];
};

// Copies every `step`th element from `first` on, and all loads of a batch are in flight at once. A flat copy
// has the same offset on both sides, and does not read `axes`.
template <bool IS_FLAT, typename W>
INLINE void copy_small(W *to, const W *from, const SmallAxes &axes, unsigned first, unsigned step, unsigned end) {
    for (; first < end; first += BATCH * step) {
        unsigned indices[BATCH], offsets[BATCH][2];
        EACH(i, BATCH) indices[i] = first + i * step;
        EACH(i, BATCH) EACH(view, 2) offsets[i][view] = IS_FLAT ? indices[i] : 0;
        EACH(axis, 8) {
            if (IS_FLAT || axis == axes.rank) break;
            EACH(i, BATCH) {
                const unsigned position = axes.extents[axis].split(indices[i]);
                EACH(view, 2) offsets[i][view] += position * axes.strides[axis][view];
            }
        }
        W values[BATCH];
        EACH(i, BATCH) if (first + i * step < end) values[i] = from[offsets[i][1]];
        EACH(i, BATCH) if (first + i * step < end) to[offsets[i][0]] = values[i];
    }
}
