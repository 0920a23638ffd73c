// Attention with a warp for each query. The warp goes through the keys 32 at a time: each thread scores one
// key, and then sums its own columns of those keys' values. Sums are kept relative to the greatest score so far.

typedef T::Wide real;
constexpr int WARPS = 8, MAX_HEAD_SIZE = 128, COLUMNS = MAX_HEAD_SIZE / 32;

extern "C" __global__ void __launch_bounds__(32 * WARPS) KERNEL(const __grid_constant__ Params params) {
    __shared__ real queries[WARPS][MAX_HEAD_SIZE];
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    unsigned block;
    const Pixel head = params.head(block);
    const unsigned query = block * WARPS + warp, keys = params.keys_of(query);
    wait_for_predecessors();
    if (query >= params.queries) return;

    for (unsigned column = lane; column < params.key_size; column += 32) {
        queries[warp][column] = params.q.at<T>(head, query, column).get();
    }
    __syncwarp();
    const real infinity = __int_as_float(0x7f800000);
    real greatest = -infinity, total = 0, sums[COLUMNS] = {};
    for (unsigned first = 0; first < keys; first += 32) {
        real score = -infinity;
        if (first + lane < keys) {
            real product = 0;
            for (unsigned column = 0; column < params.key_size; column++) {
                product += queries[warp][column] * params.k.at<T>(head, first + lane, column).get();
            }
            score = product * (real)params.scale;
            if (HAS_MASK) score += (real)params.mask.at<Mask>(head, query, first + lane).get();
        }
        real next = fmax(greatest, score);
        EACH(bit, 5) next = fmax(next, __shfl_xor_sync(~0u, next, 1 << bit));
        // While every score is minus infinity, the weights must be zero and not NaN.
        const real origin = next == -infinity ? 0 : next, decay = exp(greatest - origin), weight = exp(score - origin);
        greatest = next;
        total = total * decay + weight;
        EACH(i, COLUMNS) sums[i] *= decay;
        for (unsigned key = 0; key < min(32, keys - first); key++) {
            const real shared = __shfl_sync(~0u, weight, key);
            EACH(i, COLUMNS) {
                const unsigned column = 32 * i + lane;
                if (column < params.value_size) sums[i] += shared * params.v.at<T>(head, first + key, column).get();
            }
        }
    }
    EACH(bit, 5) total += __shfl_xor_sync(~0u, total, 1 << bit);
    EACH(i, COLUMNS) {
        const unsigned column = 32 * i + lane;
        if (column < params.value_size) params.output.at<T>(head, query, column).set(sums[i] / total);
    }
}
