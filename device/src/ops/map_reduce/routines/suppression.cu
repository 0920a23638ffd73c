// Greedy non-maximum suppression, with a block for each line of sorted scores. The block takes a batch of candidates
// at a time: all are tested against the boxes kept so far and against each other, and one thread then chooses.

constexpr int BATCH = 256, WORDS = BATCH / 32, HELPERS = 4;

// `Params` in suppression.rs has the same layout. The views are the boxes' first coordinates, the scores, the box of
// each score, and the output.
struct Params {
    Lines<4> lines;
    float4 *kept;
    u64 coordinate_stride, len, limit;
    double max_overlap, min_score;
};

INLINE float area(float4 box) { return __fmul_rn(box.z - box.x, box.w - box.y); }

// No product is fused with a sum, so that the CPU decides a tie in the same way.
INLINE bool overlaps(float4 a, float4 b, float max_overlap) {
    const float4 both = {fmaxf(a.x, b.x), fmaxf(a.y, b.y), fminf(a.z, b.z), fminf(a.w, b.w)};
    return both.x < both.z && both.y < both.w && area(both) / (area(a) + area(b) - area(both)) > max_overlap;
}

extern "C" __global__ void __launch_bounds__(BATCH *HELPERS) KERNEL(const __grid_constant__ Params p) {
    __shared__ float4 boxes[BATCH];
    __shared__ unsigned rivals[BATCH][WORDS];
    __shared__ int is_candidate[BATCH], ranks[BATCH];
    __shared__ u64 count;
    const int own = threadIdx.x % BATCH, helper = threadIdx.x / BATCH;
    wait_for_predecessors();
    for (u64 line = blockIdx.x; line < p.lines.count; line += gridDim.x) {
        const Line<T> corners = p.lines.at<T>(0, line);
        const Line<U> scores = p.lines.at<U>(1, line);
        const Line<long long> order = p.lines.at<long long>(2, line), output = p.lines.at<long long>(3, line);
        float4 *kept = p.kept + line * min(p.limit, p.len);
        u64 earlier = 0;
        // NaN is sorted first, and is no reason to stop.
        for (u64 first = 0; first < p.len && earlier < p.limit && !(scores[first].get() < p.min_score); first += BATCH) {
            if (helper == 0) {
                is_candidate[own] = first + own < p.len && scores[first + own].get() >= p.min_score;
                ranks[own] = -1;
                if (is_candidate[own]) {
                    float at[4];
                    EACH(i, 4) at[i] = (&corners[order[first + own]])[i * p.coordinate_stride].get();
                    boxes[own] = {fminf(at[0], at[2]), fminf(at[1], at[3]), fmaxf(at[0], at[2]), fmaxf(at[1], at[3])};
                }
            }
            __syncthreads();
            bool is_suppressed = false;
            for (u64 i = helper; i < earlier && is_candidate[own] && !is_suppressed; i += HELPERS) {
                is_suppressed = overlaps(kept[i], boxes[own], p.max_overlap);
            }
            __syncthreads();
            if (is_suppressed) atomicExch(&is_candidate[own], 0);
            __syncthreads();
            for (int word = helper; word < WORDS && is_candidate[own]; word += HELPERS) {
                unsigned bits = 0;
                for (int i = 32 * word; i < min(own, 32 * word + 32); i++) {
                    if (is_candidate[i] && overlaps(boxes[i], boxes[own], p.max_overlap)) bits |= 1u << i % 32;
                }
                rivals[own][word] = bits;
            }
            __syncthreads();
            if (threadIdx.x == 0) {
                unsigned chosen[WORDS] = {};
                int rank = 0;
                EACH(word, WORDS) {
                    for (int i = 32 * word; i < 32 * word + 32 && earlier + rank < p.limit; i++) {
                        if (!is_candidate[i]) continue;
                        unsigned beaten = 0;
                        EACH(other, WORDS) beaten |= rivals[i][other] & chosen[other];
                        if (!beaten) chosen[word] |= 1u << i % 32, ranks[i] = rank++;
                    }
                }
                count = earlier + rank;
            }
            __syncthreads();
            if (helper == 0 && ranks[own] >= 0) {
                kept[earlier + ranks[own]] = boxes[own];
                output[earlier + ranks[own]] = order[first + own];
            }
            earlier = count;
            __syncthreads();
        }
        for (u64 i = earlier + threadIdx.x; i < p.limit; i += BATCH * HELPERS) output[i] = -1;
    }
}
