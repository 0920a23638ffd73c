// Pools elements of type T, with one thread for each element that is written. Offsets are counted
// in the type Index, which has 32 bits where that is enough. IS_BACKWARD says which of the jobs the kernel
// has code for.

typedef T::Wide real;
enum Statistic { MAX, AVERAGE, AVERAGE_INSIDE };
enum Job { FORWARD, BACKWARD, FIND_ARGMAXES };
enum Operand { INPUT, POOLED, OUTPUT };

// A 64-bit number from the host, whose value fits an Index.
struct Word {
    u64 bits;
    __device__ operator Index() const { return bits; }
};

// `Params` in pooling.rs has the same layout. Axes are [N, C, depth, height, width].
struct Params {
    T *views[3];
    const T **argmaxes;
    struct {
        Word dims[5], strides[5];
    } of[3];
    Word window[3], stride[3], dilation[3], before[3], after[3];
    u64 statistic, job, accumulate, is_channels_last, count;
};

__device__ unsigned divide(unsigned &index, unsigned extent) {
    unsigned whole = index;
    index = extent == 1 ? whole : whole / extent;
    return whole - index * extent;
}

__device__ T &element(const Params &params, Operand operand, const Index (&at)[5], Index d, Index h, Index w) {
    const Word(&strides)[5] = params.of[operand].strides;
    Index plane = at[0] * strides[0] + at[1] * strides[1];
    return params.views[operand][plane + d * strides[2] + h * strides[3] + w * strides[4]];
}

__device__ const T *&argmax(const Params &params, const Index (&at)[5], Index d, Index h, Index w) {
    const Word(&dims)[5] = params.of[POOLED].dims;
    return params.argmaxes[(((at[0] * dims[1] + at[1]) * dims[2] + d) * dims[3] + h) * dims[4] + w];
}

// The taps of one window that lie inside the input.
struct Window {
    Index start[3], len[3];
    real counted;

    __device__ Window(const Params &params, Index d, Index h, Index w) : counted(1) {
        const Index position[3] = {d, h, w};
        EACH(axis, 3) {
            const Index first = position[axis] * params.stride[axis], step = params.dilation[axis];
            const Index before = params.before[axis], end = before + params.of[INPUT].dims[2 + axis];
            auto taps_below = [&](Index limit) {
                Index taps = limit - min(limit, first) + step - 1;
                divide(taps, step);
                return min(taps, (Index)params.window[axis]);
            };
            start[axis] = first + taps_below(before) * step - before;
            len[axis] = taps_below(end) - taps_below(before);
            counted *= params.statistic == AVERAGE ? taps_below(end + params.after[axis]) : len[axis];
        }
    }

    __device__ const T &tap(const Params &params, const Index (&at)[5], Index d, Index h, Index w) const {
        const Word(&steps)[3] = params.dilation;
        return element(params, INPUT, at, start[0] + d * steps[0], start[1] + h * steps[1], start[2] + w * steps[2]);
    }

    // Returns the average or the maximum. For the maximum, `best` is set to its address.
    __device__ real pool(const Params &params, const Index (&at)[5], const T *&best) const {
        real result = neutral(params);
        best = nullptr;
        for (Index d = 0; d < len[0]; d++) {
            for (Index h = 0; h < len[1]; h++) {
                for (Index w = 0; w < len[2]; w++) {
                    const T &next = tap(params, at, d, h, w);
                    real value = next.get();
                    if (params.statistic != MAX) {
                        result += value;
                    } else if (!best || value > result || value != value) {
                        result = value;
                        best = &next;
                    }
                }
            }
        }
        return params.statistic == MAX ? result : result / counted;
    }

    static __device__ real neutral(const Params &params) {
        return params.statistic == MAX ? -__int_as_float(0x7f800000) : 0;
    }

    // Returns whether `at`, which lies within the window's span, is one of the window's taps.
    __device__ bool has(const Params &params, const Index (&at)[5]) const {
        bool is_tap = true;
        EACH(axis, 3) {
            Index distance = at[2 + axis] - start[axis];
            is_tap &= at[2 + axis] >= start[axis] && divide(distance, (Index)params.dilation[axis]) == 0;
        }
        return is_tap;
    }
};

__device__ real gradient(const Params &params, const Index (&at)[5]) {
    // These are the windows that span this element.
    Index start[3], end[3];
    for (int axis = 0; axis < 3; axis++) {
        Index last = at[2 + axis] + params.before[axis];
        Index first = last - min(last, (params.window[axis] - 1) * params.dilation[axis]);
        first += params.stride[axis] - 1;
        divide(first, (Index)params.stride[axis]);
        divide(last, (Index)params.stride[axis]);
        start[axis] = first;
        end[axis] = min(last + 1, (Index)params.of[POOLED].dims[2 + axis]);
    }
    const T *own = &element(params, INPUT, at, at[2], at[3], at[4]), *best;
    real sum = 0;
    for (Index d = start[0]; d < end[0]; d++) {
        for (Index h = start[1]; h < end[1]; h++) {
            for (Index w = start[2]; w < end[2]; w++) {
                Window window(params, d, h, w);
                real incoming = element(params, POOLED, at, d, h, w).get();
                if (params.statistic == MAX) {
                    if (params.argmaxes) {
                        best = argmax(params, at, d, h, w);
                    } else {
                        window.pool(params, at, best);
                    }
                    sum += best == own ? incoming : 0;
                } else if (window.has(params, at)) {
                    sum += incoming / window.counted;
                }
            }
        }
    }
    return sum;
}

extern "C" __global__ void KERNEL(const __grid_constant__ Params params) {
    wait_for_predecessors();
    for (u64 index = first_index(); index < params.count; index += index_step()) {
        const Word(&dims)[5] = params.of[params.job == FIND_ARGMAXES ? POOLED : OUTPUT].dims;
        Index at[5], rest = index;
        if (params.is_channels_last) at[1] = divide(rest, (Index)dims[1]);
        for (int axis = 4; axis > 1; axis--) at[axis] = divide(rest, (Index)dims[axis]);
        if (!params.is_channels_last) at[1] = divide(rest, (Index)dims[1]);
        at[0] = rest;

        const T *best;
        real result = IS_BACKWARD && params.job == BACKWARD ? gradient(params, at)
                                                           : Window(params, at[2], at[3], at[4]).pool(params, at, best);
        if (IS_BACKWARD && params.job == FIND_ARGMAXES) {
            argmax(params, at, at[2], at[3], at[4]) = best;
            continue;
        }
        T &output = element(params, OUTPUT, at, at[2], at[3], at[4]);
        output.set(params.accumulate ? result + output.get() : result);
    }
}
