// The kernel of every formula. source.rs defines these before this file:
//
//   real       the type that it computes in
//   WIDTH      the elements that a thread takes at once, along axis 0
//   OPERANDS   the inputs and outputs
//   NUMBERS    the numbers that the formula takes as parameters
//   TERMS      the terms that are folded, and FOLD how
//   ALONG_ROWS whether the inner axes are the reduced ones

constexpr int THREADS = 256;
// The number of totals that a thread keeps.
constexpr int LIVE = ALONG_ROWS ? 1 : WIDTH;
constexpr int SLOTS = TERMS > 0 ? TERMS : 1;

constexpr bool IS_INTEGER = (real)0.5 == 0;

enum Fold { SUM, PRODUCT, MAX, ARG_MAX };
enum Phase { WHOLE, PARTS, JOIN };

// `encode_params` in gpu.rs writes these words. The axes before `split` are the inner ones: all kept, or all
// reduced. The rest are of the other kind. Axis 0 counts packets.
struct Params {
    u64 split, rank, inner_len, inner_count, outer_count;
    // `lanes` counts a block's threads along the inner axes, and `parts` the blocks that share one total.
    u64 lanes, parts, phase, partials;
    // Each of these masks has a bit for each operand.
    u64 packed, accumulates;
    // Each operand is an address, or the bits of a constant.
    u64 operands[OPERANDS];
    struct {
        u64 extent;
        u64 strides[OPERANDS];
    } axes[9];
    // The last number is padding, because an array cannot be empty.
    Number numbers[NUMBERS + 1];
};

// Where a packet is in each operand, and how many of its elements exist.
struct Cursor {
    u64 offsets[OPERANDS];
    int len;
};

struct Totals {
    real of[SLOTS];
};

struct Constant;
struct Position;

// source.rs generates these two functions from the formula.
INLINE void terms(const Params &params, const Cursor &at, Totals (&results)[WIDTH]);
INLINE void outputs(const Params &params, const Cursor &at, const Totals (&totals)[WIDTH]);

INLINE u64 mix(u64 bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    return bits ^ bits >> 31;
}

// This is the SplitMix64 generator, as in cpu.rs.
INLINE real uniform(const Params &params, const Cursor &at, int element, int which) {
    constexpr u64 GOLDEN_GAMMA = 0x9e3779b97f4a7c15ull;
    constexpr int COUNTER = 1 % OPERANDS, POSITION = 2 % OPERANDS;
    u64 key = mix(mix(*(const u64 *)params.operands[0]) + *(const u64 *)params.operands[COUNTER] * GOLDEN_GAMMA);
    u64 position = at.offsets[POSITION] + element * params.axes[0].strides[POSITION];
    return (unsigned)(mix(key + (position + 1) * GOLDEN_GAMMA) >> (40 - 24 * which) & 0xffffff) / (real)(1 << 24);
}

// An operand's packet. A formula fetches all of its operands before it unpacks the first, because unpacking
// waits for the load, and the loads would otherwise follow each other.
template <typename T> struct Access {
    // Elements of 8 or 16 bits that are loaded one by one each take a word, since joining them would wait too.
    static constexpr int WORDS = (sizeof(T) + 3) / 4;
    alignas(16) unsigned words[WIDTH * WORDS];

    static INLINE bool is_packed(const Params &params, const Cursor &at, int operand) {
        return params.packed >> operand & 1 && at.len == WIDTH;
    }

    static INLINE void copy_packet(void *to, const void *from) {
        if constexpr (WIDTH * sizeof(T) == 8) *(uint2 *)to = *(const uint2 *)from;
        else EACH(i, WIDTH * sizeof(T) / 16) ((uint4 *)to)[i] = ((const uint4 *)from)[i];
    }

    INLINE void fetch_element(int i, const T *from) {
        if constexpr (sizeof(T) <= 2) words[i] = from->bits;
        else ((T *)words)[i] = *from;
    }

    INLINE real element(int i) const { return ((const T *)(words + i * WORDS))->get(); }

    INLINE void fetch(const Params &params, const Cursor &at, int operand) {
        const T *start = (const T *)params.operands[operand] + at.offsets[operand];
        const u64 step = params.axes[0].strides[operand];
        EACH(word, WIDTH * WORDS) words[word] = 0;
        if (is_packed(params, at, operand)) {
            copy_packet(words, start);
        } else if (step == 0) {
            fetch_element(0, start);
        } else {
            EACH(i, WIDTH) if (i < at.len) fetch_element(i, start + i * step);
        }
    }

    INLINE void unpack(const Params &params, const Cursor &at, int operand, real (&values)[WIDTH]) const {
        if (is_packed(params, at, operand)) EACH(i, WIDTH) values[i] = ((const T *)words)[i].get();
        else if (params.axes[0].strides[operand] == 0) EACH(i, WIDTH) values[i] = element(0);
        else EACH(i, WIDTH) values[i] = element(i);
    }

    static INLINE void store(const Params &params, const Cursor &at, int operand, real (&values)[WIDTH]) {
        if (params.accumulates >> operand & 1) {
            Access packet;
            real earlier[WIDTH];
            packet.fetch(params, at, operand);
            packet.unpack(params, at, operand, earlier);
            EACH(i, WIDTH) values[i] += earlier[i];
        }
        T *start = (T *)params.operands[operand] + at.offsets[operand];
        if (is_packed(params, at, operand)) {
            Packet<T, WIDTH> packet;
            EACH(i, WIDTH) packet.elements[i].set(values[i]);
            copy_packet(start, &packet);
        } else {
            EACH(i, WIDTH) {
                if (i < at.len) start[i * params.axes[0].strides[operand]].set(values[i]);
            }
        }
    }
};

template <> struct Access<Constant> {
    INLINE void fetch(const Params &, const Cursor &, int) {}

    INLINE void unpack(const Params &params, const Cursor &, int operand, real (&values)[WIDTH]) const {
        const double number = __longlong_as_double(params.operands[operand]);
        EACH(i, WIDTH) values[i] = IS_INTEGER ? (real)(long long)number : (real)number;
    }
};

template <> struct Access<Position> {
    INLINE void fetch(const Params &, const Cursor &, int) {}

    INLINE void unpack(const Params &params, const Cursor &at, int operand, real (&values)[WIDTH]) const {
        real first = at.offsets[operand], step = params.axes[0].strides[operand];
        EACH(i, WIDTH) values[i] = first + i * step;
    }
};

// Moves to `index` along the inner axes, or along the outer ones. Axis 0 stays out of the loop, so the
// compiler knows that a row has one output, and keeps no registers for a packet of them.
INLINE Cursor moved(const Params &params, Cursor at, bool inner, u64 index) {
    const int end = inner ? params.split : params.rank;
    auto take = [&](int axis) { return axis + 1 < end ? divide(index, params.axes[axis].extent) : index; };
    auto advance = [&](int axis, u64 position) {
        EACH(operand, OPERANDS) at.offsets[operand] += position * params.axes[axis].strides[operand];
    };
    if (inner) {
        const u64 position = take(0) * WIDTH;
        at.len = min((u64)WIDTH, params.inner_len - position);
        advance(0, position);
    }
#pragma unroll 1
    for (int axis = inner ? 1 : params.split; axis < end; axis++) advance(axis, take(axis));
    return at;
}

#if TERMS > 0
template <typename R> struct Limits {
    typedef R Wrapping;
    static INLINE R highest() { return __int_as_float(0x7f800000); }
    static INLINE R lowest() { return -highest(); }
};
template <typename S> struct IntegerLimits {
    typedef u64 Wrapping;
    static INLINE S highest() { return Integer<S>::HIGHEST; }
    static INLINE S lowest() { return Integer<S>::LOWEST; }
};
template <> struct Limits<long long> : IntegerLimits<long long> {};
template <> struct Limits<u64> : IntegerLimits<u64> {};
// A signed overflow is undefined, so integers are added and multiplied as unsigned ones.
typedef Limits<real>::Wrapping Wrapping;

// Merges `next` into `into`. `is_later` says that `next` is known to come later, as it does within a packet.
INLINE void merge(Totals &into, const Totals &next, bool is_later = false) {
    if (FOLD == SUM) {
        for (int term = 0; term < TERMS; term++) into.of[term] = (Wrapping)into.of[term] + next.of[term];
    } else if (FOLD == PRODUCT) {
        into.of[0] = (Wrapping)into.of[0] * next.of[0];
    } else if (FOLD == MAX) {
        into.of[0] = maximum(into.of[0], next.of[0]);
    } else {
        real a = into.of[0], b = next.of[0];
        bool is_earlier = !is_later && next.of[SLOTS - 1] < into.of[SLOTS - 1];
        bool wins = is_earlier ? b >= a | b != b : !(b <= a) & a == a;
        for (int term = 0; term < SLOTS; term++) into.of[term] = wins ? next.of[term] : into.of[term];
    }
}

INLINE void add_packet(const Params &params, Cursor at, int len, Totals (&totals)[WIDTH]) {
    Totals next[WIDTH];
    at.len = len;
    terms(params, at, next);
    // A packet is folded first, which keeps a long sum's rounding small.
    EACH(i, WIDTH) if (i >= LIVE && i < len) merge(next[0], next[i], true);
    EACH(i, LIVE) if (i < len) merge(totals[i], next[i]);
}

INLINE void reduce(const Params &params) {
    __shared__ Totals shared[LIVE][THREADS];
    const unsigned lanes = params.lanes, rows = THREADS / lanes, x = threadIdx.x % lanes, y = threadIdx.x / lanes;
    // A team is the threads that share a total. These give its size, this thread's index in it, and the
    // distance between its threads.
    const unsigned team = ALONG_ROWS ? lanes : rows, member = ALONG_ROWS ? x : y, gap = ALONG_ROWS ? 1 : lanes;
    const unsigned parts = params.phase == PARTS ? params.parts : 1, part = blockIdx.x % parts;
    const u64 kept_count = ALONG_ROWS ? params.outer_count : params.inner_count;
    const u64 reduced_count =
        params.phase == JOIN ? params.parts : ALONG_ROWS ? params.inner_count : params.outer_count;
    const int teams = THREADS / team;
    Totals *partials = (Totals *)params.partials;

    for (u64 tile = blockIdx.x / parts; tile * teams < kept_count; tile += gridDim.x / parts) {
        const u64 kept = tile * teams + (ALONG_ROWS ? y : x);
        const Cursor base = moved(params, Cursor{{}, 1}, !ALONG_ROWS, kept < kept_count ? kept : 0);
        const real lowest = Limits<real>::lowest(), highest = Limits<real>::highest();
        Totals totals[WIDTH];
        EACH(i, WIDTH) {
            for (int term = 0; term < SLOTS; term++) {
                totals[i].of[term] = FOLD == SUM ? 0 : FOLD == PRODUCT ? 1 : term ? highest : lowest;
            }
        }

        const u64 end = kept < kept_count ? reduced_count : 0;
        for (u64 index = part * team + member; index < end; index += parts * team) {
            if (params.phase == JOIN) {
                EACH(i, LIVE) merge(totals[i], partials[(kept * params.parts + index) * LIVE + i]);
                continue;
            }
            const Cursor at = moved(params, base, ALONG_ROWS, index);
            // The call is written twice, so that the usual case of a whole packet has no test for each
            // element.
            if (at.len == WIDTH) add_packet(params, at, WIDTH, totals);
            else add_packet(params, at, at.len, totals);
        }

        for (unsigned half = team / 2; half > 0; half /= 2) {
            EACH(i, LIVE) if (member >= half && member < 2 * half) shared[i][threadIdx.x] = totals[i];
            __syncthreads();
            EACH(i, LIVE) if (member < half) merge(totals[i], shared[i][threadIdx.x + half * gap]);
        }
        // The next tile writes what this one may still be reading.
        __syncthreads();

        if (member > 0 || kept >= kept_count) continue;
        if (params.phase == PARTS) {
            EACH(i, LIVE) partials[(kept * parts + part) * LIVE + i] = totals[i];
        } else {
            outputs(params, base, totals);
        }
    }
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(TABLE(Params) table) {
    const Params &params = table.own();
    wait_for_predecessors();
#if TERMS > 0
    reduce(params);
#else
    for (u64 index = first_index(); index < params.inner_count; index += index_step()) {
        outputs(params, moved(params, Cursor{}, true, index), {});
    }
#endif
}
