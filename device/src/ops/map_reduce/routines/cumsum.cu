// Running sums along lines. Which terms are added together depends only on the shapes.

constexpr int THREADS = 256, WARPS = THREADS / 32, EACH_THREAD = 4;

enum Phase { SERIAL, TOTALS, SCAN };

// `Params` in cumsum.rs has the same layout.
struct Params {
    Lines<2> lines;
    Total *totals;
    u64 phase, len, parts, part_len;
};

// Returns the sum of `own` over the block's earlier threads, and sets `all` to that over all its threads.
INLINE Total sum_before(Total own, Total &all) {
    __shared__ Total of_warps[WARPS];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    for (int gap = 1; gap < 32; gap *= 2) {
        const Total earlier = __shfl_up_sync(~0u, own, gap);
        if (lane >= gap) own += earlier;
    }
    // The previous call may still be reading the warps' sums.
    __syncthreads();
    if (lane == 31) of_warps[warp] = own;
    __syncthreads();
    Total before = __shfl_up_sync(~0u, own, 1);
    if (lane == 0) before = 0;
    all = 0;
    EACH(other, WARPS) {
        if (other == warp) before += all;
        all += of_warps[other];
    }
    return before;
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const __grid_constant__ Params p) {
    wait_for_predecessors();
    if (p.phase == SERIAL) {
        for (u64 line = first_index(); line < p.lines.count; line += index_step()) {
            const Line<T> x = p.lines.at<T>(0, line), y = p.lines.at<T>(1, line);
            Total sum = 0;
            for (u64 i = 0; i < p.len; i++) y[i].set(sum += x[i].get());
        }
        return;
    }
    for (u64 block = blockIdx.x; block < p.lines.count * p.parts; block += gridDim.x) {
        u64 line = block;
        const u64 part = divide(line, p.parts), end = min(p.len, (part + 1) * p.part_len);
        const Line<T> x = p.lines.at<T>(0, line), y = p.lines.at<T>(1, line);
        Total own = 0, carried;
        if (p.phase == TOTALS) {
            for (u64 i = part * p.part_len + threadIdx.x; i < end; i += THREADS) own += x[i].get();
            sum_before(own, carried);
            if (threadIdx.x == 0) p.totals[block] = carried;
            continue;
        }
        for (u64 i = threadIdx.x; i < part; i += THREADS) own += p.totals[block - part + i];
        sum_before(own, carried);
        for (u64 tile = part * p.part_len; tile < end; tile += THREADS * EACH_THREAD) {
            const u64 first = tile + threadIdx.x * EACH_THREAD;
            Total sums[EACH_THREAD], all;
            own = 0;
            EACH(i, EACH_THREAD) sums[i] = own += first + i < end ? x[first + i].get() : 0;
            const Total before = carried + sum_before(own, all);
            EACH(i, EACH_THREAD) if (first + i < end) y[first + i].set(before + sums[i]);
            carried += all;
        }
    }
}
