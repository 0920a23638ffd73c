// Dropout between the layers of a recurrent network. It follows elements.cuh, and computes the same
// masks as masks.rs.

__device__ u64 scramble(u64 key, u64 index) {
    u64 bits = key + (index + 1) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    return bits ^ bits >> 31;
}

// For one thread. The state is the seed and the number of runs so far.
extern "C" __global__ void draw_key(u64 *state, u64 *key) {
    *key = scramble(scramble(state[0], 0), state[1]++);
}

template <typename T>
__device__ void mask(T *to, const T *from, u64 count, u64 key, u64 threshold, double scale) {
    typename T::Wide factor = scale;
    for (u64 index = first_index(); index < count; index += index_step()) {
        to[index].set(from[index].get() * (scramble(key, index) >> 1 < threshold ? 0 : factor));
    }
}

#define MASK(T)                                                                                  \
    extern "C" __global__ void mask_##T(T *to, const T *from, u64 count, const u64 *key, u64 layer, \
                                        u64 threshold, double scale) {                           \
        mask(to, from, count, scramble(*key, layer), threshold, scale);                          \
    }
MASK(f32)
MASK(f16)
MASK(bf16)
MASK(f64)
