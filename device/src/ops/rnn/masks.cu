// Dropout between the layers of a recurrent network. It computes the same masks as masks.rs, which
// defines either DRAWS_KEY or the dtype T.

__device__ u64 splitmix64(u64 key, u64 index) {
    u64 bits = key + (index + 1) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    return bits ^ bits >> 31;
}

#ifdef DRAWS_KEY
// This kernel runs on one thread. The state is the seed and the number of runs so far.
extern "C" __global__ void KERNEL(u64 *state, u64 *key) {
    *key = splitmix64(splitmix64(state[0], 0), state[1]++);
}
#else
extern "C" __global__ void KERNEL(T *to, const T *from, u64 count, const u64 *run_key, u64 layer, u64 threshold,
                                  double scale) {
    const u64 key = splitmix64(*run_key, layer);
    const T::Wide factor = scale;
    for (u64 index = first_index(); index < count; index += index_step()) {
        to[index].set(from[index].get() * (splitmix64(key, index) >> 1 < threshold ? 0 : factor));
    }
}
#endif
