// Pools a channels-last tensor of type T, with one thread for each packet of channels that is written.
// pooling_packets.rs defines WIDTH, the window's DEPTH, HEIGHT and COLUMNS, and STATISTIC before this file.

enum Statistic { MAX, AVERAGE, AVERAGE_INSIDE };
typedef Channels<T, WIDTH, WIDTH> Values;

// pooling_packets.rs has the same layouts. `end` is where the padding after the input ends.
struct Axis {
    Divisor outputs;
    unsigned extent, end, stride, dilation, before;
};

struct Params {
    Image x, y;
    unsigned x_depth_stride, y_depth_stride, count;
    Divisor slab, slabs;
    Axis axes[3];
};

// Returns the greater of each pair of elements in the two words, or NaN.
template <typename E> INLINE unsigned greater(unsigned a, unsigned b) {
    const float low = maximum(Words<E>::get(&a, 0), Words<E>::get(&b, 0));
    constexpr int HIGH = sizeof(E) == 2;
    return Words<E>::of(low, maximum(Words<E>::get(&a, HIGH), Words<E>::get(&b, HIGH)));
}

#if __CUDA_ARCH__ >= 800
template <> INLINE unsigned greater<f16>(unsigned a, unsigned b) {
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

template <> INLINE unsigned greater<bf16>(unsigned a, unsigned b) {
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
#endif

extern "C" __global__ void KERNEL(const __grid_constant__ Params params) {
    // A block takes many rows of a slab of channels, which keeps the rows that they share in the L1 cache.
    unsigned rest = first_index(), output[3], corner[3];
    const bool is_wanted = rest < params.count;
    unsigned packet = params.slab.split(rest);
    output[2] = params.axes[2].outputs.split(rest), output[1] = params.axes[1].outputs.split(rest);
    packet += params.slabs.split(rest) * params.slab.value;
    output[0] = params.axes[0].outputs.split(rest);
    // Coordinates in the padding before the input wrap around, and so are too large.
    EACH(axis, 3) corner[axis] = output[axis] * params.axes[axis].stride - params.axes[axis].before;
    wait_for_predecessors();
    if (!is_wanted) return;

    const float infinity = __int_as_float(0x7f800000);
    const unsigned lowest = Words<T>::of(-infinity, -infinity);
    Values result;
    EACH(word, Values::WORDS) result.words[word] = lowest;
    float sums[WIDTH] = {}, counted = 0;
#pragma unroll 1
    for (unsigned deep = 0; deep < DEPTH; deep++) {
#pragma unroll HEIGHT * COLUMNS <= 25 ? HEIGHT : 1
        for (unsigned down = 0; down < HEIGHT; down++) {
#pragma unroll COLUMNS <= 16 ? COLUMNS : 8
            for (unsigned right = 0; right < COLUMNS; right++) {
                unsigned at[3] = {deep, down, right};
                bool is_inside = true, is_padded = true;
                EACH(axis, 3) {
                    at[axis] = corner[axis] + at[axis] * params.axes[axis].dilation;
                    is_inside &= at[axis] < params.axes[axis].extent;
                    is_padded &= (int)at[axis] < (int)params.axes[axis].end;
                }
                Values tap;
                const unsigned offset = params.x.offset({rest, at[1], at[2]}) + at[0] * params.x_depth_stride;
                tap.load(params.x, offset + packet * WIDTH, is_inside ? WIDTH : 0);
                if (STATISTIC == MAX) {
                    if (is_inside) EACH(word, Values::WORDS)
                        result.words[word] = greater<T>(result.words[word], tap.words[word]);
                } else {
                    EACH(i, WIDTH) sums[i] += tap.get(i);
                    counted += STATISTIC == AVERAGE ? is_padded : is_inside;
                }
            }
        }
    }
    if (STATISTIC != MAX) {
        EACH(i, WIDTH) sums[i] = sizeof(T) == 2 ? sums[i] * (1 / counted) : sums[i] / counted;
        result.set(sums);
    }
    const unsigned offset = params.y.offset({rest, output[1], output[2]}) + output[0] * params.y_depth_stride;
    result.store(params.y, offset + packet * WIDTH, WIDTH);
}
