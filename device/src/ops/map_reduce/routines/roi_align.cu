// Pools bilinear samples of regions, with one thread for each output. roi_align.rs does the same on the CPU.

typedef T::Wide real;

// `Params` in roi_align.rs has the same layout.
struct Params {
    const T *x;
    const U *regions;
    const u64 *images;
    T *output;
    u64 x_dims[4], x_strides[4], dims[4], strides[4], region_strides[2], image_stride;
    // The output's axes, innermost in memory first.
    u64 order[4];
    u64 count, samples, takes_max;
};

// The samples of one bin along one axis. Only those that are `tried`, from `first` on, can lie inside the image.
struct Samples {
    float start, size, count, first, extent;
    int tried;

    INLINE Samples(float origin, float length, float bin, float bins, float fixed, float extent) : extent(extent) {
        size = length / bins, start = origin + __fmul_rn(bin, size);
        count = fixed > 0 ? fixed : fmaxf(ceilf(size), 0), first = 0;
        tried = fixed > 0 ? fixed : fminf(count, 2 * extent + 8);
        if (fixed == 0 && count > 2) {
            first = fminf(fmaxf(floorf(-2 * count / size - start * count / size), 0), count);
            tried = fminf(tried, count - first);
        }
    }

    // Finds the two neighbours of a sample and the second one's weight, unless it is outside.
    INLINE bool locate(int index, u64 (&at)[2], float &weight) const {
        float position = start + __fmul_rn(first + index + 0.5f, size) / count;
        if (!(position >= -1 && position <= extent)) return false;
        position = fminf(fmaxf(position, 0), extent - 1);
        at[0] = position, at[1] = fminf(at[0] + 1, extent - 1), weight = position - at[0];
        return true;
    }
};

extern "C" __global__ void KERNEL(const __grid_constant__ Params p) {
    wait_for_predecessors();
    for (u64 index = first_index(); index < p.count; index += index_step()) {
        u64 rest = index, at[4], offset = 0;
        EACH(i, 4) {
            const u64 position = divide(rest, p.dims[p.order[i]]);
            EACH(axis, 4) if (axis == p.order[i]) at[axis] = position;
            offset += position * p.strides[p.order[i]];
        }
        float region[4];
        EACH(i, 4) region[i] = p.regions[at[0] * p.region_strides[0] + i * p.region_strides[1]].get();
        const u64 image = p.images[at[0] * p.image_stride];
        if (image >= p.x_dims[0] || !isfinite(region[0] + region[1] + region[2] + region[3])) {
            p.output[offset].set(__int_as_float(0x7fc00000));
            continue;
        }
        const Samples rows(region[1], region[3], at[2], p.dims[2], p.samples, p.x_dims[2]);
        const Samples columns(region[0], region[2], at[3], p.dims[3], p.samples, p.x_dims[3]);
        const T *plane = p.x + image * p.x_strides[0] + at[1] * p.x_strides[1];
        real sum = 0, largest = -__int_as_float(0x7f800000);
        u64 inside = 0;
        for (int row = 0; row < rows.tried; row++) {
            u64 y[2], x[2];
            float down, right;
            if (!rows.locate(row, y, down)) continue;
            for (int column = 0; column < columns.tried; column++) {
                if (!columns.locate(column, x, right)) continue;
                inside++;
                EACH(i, 2) EACH(j, 2) {
                    const real term = (i ? down : 1 - down) * (j ? right : 1 - right)
                                      * plane[y[i] * p.x_strides[2] + x[j] * p.x_strides[3]].get();
                    sum += term, largest = maximum(largest, term);
                }
            }
        }
        const float all = fmaxf(rows.count * columns.count, 1);
        p.output[offset].set(!p.takes_max ? sum / all : inside < all ? maximum(largest, (real)0) : largest);
    }
}
