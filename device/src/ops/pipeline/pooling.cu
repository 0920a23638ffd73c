// Pooling of elements of type T, a thread for each one that is written. It follows elements.cuh.
// Offsets are counted in the type Index, which has 32 bits where that is enough.

typedef T::Wide real;
enum Statistic { MAX, AVERAGE, AVERAGE_INSIDE };
enum Job { FORWARD, BACKWARD, FIND_WINNERS };
enum Operand { INPUT, POOLED, OUTPUT };

// A 64-bit number of the host's, which fits an Index.
struct Word {
    u64 bits;
    __device__ operator Index() const { return bits; }
};

// `Frame` in pooling.rs has the same layout. Axes are [N, C, depth, height, width].
struct Frame {
    T *views[3];
    const T **winners;
    struct {
        Word dims[5], strides[5];
    } of[3];
    Word window[3], stride[3], padding[3];
    u64 statistic, job, accumulate, is_channels_last, count;
};

__device__ unsigned divide(unsigned &index, unsigned extent) {
    unsigned whole = index;
    index = extent == 1 ? whole : whole / extent;
    return whole - index * extent;
}

__device__ T &element(const Frame &frame, Operand operand, const Index (&at)[5], Index d, Index h, Index w) {
    const Word(&strides)[5] = frame.of[operand].strides;
    Index plane = at[0] * strides[0] + at[1] * strides[1];
    return frame.views[operand][plane + d * strides[2] + h * strides[3] + w * strides[4]];
}

__device__ const T *&winner(const Frame &frame, const Index (&at)[5], Index d, Index h, Index w) {
    const Word(&dims)[5] = frame.of[POOLED].dims;
    return frame.winners[(((at[0] * dims[1] + at[1]) * dims[2] + d) * dims[3] + h) * dims[4] + w];
}

struct Window {
    Index start[3], end[3];
    real counted;

    __device__ Window(const Frame &frame, Index d, Index h, Index w) : counted(1) {
        const Index position[3] = {d, h, w};
        for (int axis = 0; axis < 3; axis++) {
            Index extent = frame.of[INPUT].dims[2 + axis], padding = frame.padding[axis];
            Index first = position[axis] * frame.stride[axis];
            Index last = min(first + frame.window[axis], extent + 2 * padding);
            start[axis] = max(first, padding) - padding;
            end[axis] = min(last - padding, extent);
            counted *= frame.statistic == AVERAGE ? last - first : end[axis] - start[axis];
        }
    }

    // The average, or the greatest element and where that is.
    __device__ real yield(const Frame &frame, const Index (&at)[5], const T *&best) const {
        real result = 0;
        best = nullptr;
        for (Index d = start[0]; d < end[0]; d++) {
            for (Index h = start[1]; h < end[1]; h++) {
                for (Index w = start[2]; w < end[2]; w++) {
                    const T &tap = element(frame, INPUT, at, d, h, w);
                    real value = tap.get();
                    if (frame.statistic != MAX) {
                        result += value;
                    } else if (!best || value > result || value != value) {
                        result = value;
                        best = &tap;
                    }
                }
            }
        }
        return frame.statistic == MAX ? result : result / counted;
    }
};

__device__ real gradient(const Frame &frame, const Index (&at)[5]) {
    // The windows that hold this element.
    Index start[3], end[3];
    for (int axis = 0; axis < 3; axis++) {
        Index last = at[2 + axis] + frame.padding[axis], first = last - min(last, (Index)frame.window[axis] - 1);
        first += frame.stride[axis] - 1;
        divide(first, (Index)frame.stride[axis]);
        divide(last, (Index)frame.stride[axis]);
        start[axis] = first;
        end[axis] = min(last + 1, (Index)frame.of[POOLED].dims[2 + axis]);
    }
    const T *own = &element(frame, INPUT, at, at[2], at[3], at[4]), *best;
    real sum = 0;
    for (Index d = start[0]; d < end[0]; d++) {
        for (Index h = start[1]; h < end[1]; h++) {
            for (Index w = start[2]; w < end[2]; w++) {
                Window window(frame, d, h, w);
                real incoming = element(frame, POOLED, at, d, h, w).get();
                if (frame.statistic == MAX) {
                    if (frame.winners) {
                        best = winner(frame, at, d, h, w);
                    } else {
                        window.yield(frame, at, best);
                    }
                    sum += best == own ? incoming : 0;
                } else {
                    sum += incoming / window.counted;
                }
            }
        }
    }
    return sum;
}

extern "C" __global__ void run(const __grid_constant__ Frame frame) {
    for (u64 index = first_index(); index < frame.count; index += index_step()) {
        const Word(&dims)[5] = frame.of[frame.job == FIND_WINNERS ? POOLED : OUTPUT].dims;
        Index at[5], rest = index;
        if (frame.is_channels_last) at[1] = divide(rest, (Index)dims[1]);
        for (int axis = 4; axis > 1; axis--) at[axis] = divide(rest, (Index)dims[axis]);
        if (!frame.is_channels_last) at[1] = divide(rest, (Index)dims[1]);
        at[0] = rest;

        const T *best;
        real result = frame.job == BACKWARD ? gradient(frame, at)
                                            : Window(frame, at[2], at[3], at[4]).yield(frame, at, best);
        if (frame.job == FIND_WINNERS) {
            winner(frame, at, at[2], at[3], at[4]) = best;
            continue;
        }
        T &output = element(frame, OUTPUT, at, at[2], at[3], at[4]);
        output.set(frame.accumulate ? result + output.get() : result);
    }
}
