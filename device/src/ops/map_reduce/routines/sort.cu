// The first elements of each line in sorted order. A block sorts each tile, and then each launch merges pairs of
// runs. A run keeps only as many entries as are wanted, at the place where it starts.

constexpr int MAX_TILE = 2048;

// No two entries of a line are equal, because their positions differ.
struct Entry {
    u64 key, position;

    INLINE bool operator<(const Entry &other) const {
        return key < other.key || (key == other.key && position < other.position);
    }
};

// `Params` in sort.rs has the same layout. The views are the input, the values and the positions.
struct Params {
    Lines<3> lines;
    const Entry *from;
    Entry *to;
    // `run` is the length of the runs that this launch makes, and `from` is null if those are tiles.
    u64 len, wanted, run, flipped_bits;
};

// Keys are in the order of their values. NaN is the greatest, and both zeros are equal.
INLINE u64 key_of(double value) {
    const long long bits = __double_as_longlong(value == 0 ? 0.0 : value);
    return value != value ? ~0ull : bits < 0 ? ~bits : bits | 1ull << 63;
}
INLINE u64 key_of(long long value) { return value ^ 1ull << 63; }
INLINE u64 key_of(u64 value) { return value; }

INLINE void put(const Params &p, u64 line, u64 start, u64 rank, Entry entry) {
    if (rank >= p.wanted) return;
    if (p.run < p.len) {
        p.to[line * p.len + start + rank] = entry;
    } else {
        p.lines.at<T>(1, line)[rank] = p.lines.at<T>(0, line)[entry.position];
        p.lines.at<u64>(2, line)[rank] = entry.position;
    }
}

// This is a bitonic sort. A tile's length is a power of two, and the entries past the line's end come last.
INLINE void sort_tiles(const Params &p) {
    __shared__ Entry entries[MAX_TILE];
    const unsigned tile = p.run;
    const u64 tiles = (p.len + tile - 1) / tile;
    for (u64 block = blockIdx.x; block < p.lines.count * tiles; block += gridDim.x) {
        u64 line = block;
        const u64 start = divide(line, tiles) * tile;
        const Line<T> x = p.lines.at<T>(0, line);
        for (unsigned i = threadIdx.x; i < tile; i += blockDim.x) {
            const u64 at = start + i;
            entries[i] = {at < p.len ? key_of((Exact<T>::Type)x[at].get()) ^ p.flipped_bits : ~0ull, at};
        }
        for (unsigned size = 2; size <= tile; size *= 2) {
            for (unsigned gap = size / 2; gap > 0; gap /= 2) {
                __syncthreads();
                for (unsigned pair = threadIdx.x; pair < tile / 2; pair += blockDim.x) {
                    const unsigned low = 2 * pair - (pair & gap - 1);
                    const Entry a = entries[low], b = entries[low + gap];
                    if ((b < a) == !(low & size)) entries[low] = b, entries[low + gap] = a;
                }
            }
        }
        __syncthreads();
        for (unsigned i = threadIdx.x; i < tile && start + i < p.len; i += blockDim.x) put(p, line, start, i, entries[i]);
        __syncthreads();
    }
}

// An entry's new rank is its old one plus the number of entries before it in the other run.
INLINE void merge_runs(const Params &p) {
    const u64 half = p.run / 2, kept = min(half, p.wanted), halves = (p.len + half - 1) / half;
    for (u64 index = first_index(); index < p.lines.count * halves * kept; index += index_step()) {
        u64 line = index;
        const u64 rank = divide(line, kept), own = divide(line, halves), other = (own ^ 1) * half;
        if (own * half + rank >= p.len) continue;
        const Entry *entries = p.from + line * p.len, entry = entries[own * half + rank];
        u64 low = 0, high = other < p.len ? min(kept, p.len - other) : 0;
        while (low < high) {
            const u64 middle = (low + high) / 2;
            if (entries[other + middle] < entry) low = middle + 1;
            else high = middle;
        }
        put(p, line, own / 2 * p.run, rank + low, entry);
    }
}

extern "C" __global__ void __launch_bounds__(MAX_TILE / 2) KERNEL(const __grid_constant__ Params p) {
    wait_for_predecessors();
    if (p.from) merge_runs(p);
    else sort_tiles(p);
}
