// What the specialised kernels share. `Image` has the same layout in image.rs.

struct Pixel {
    unsigned image, row, column;
};

struct Image {
    u64 start;
    unsigned image_stride, row_stride, column_stride, channel_stride;

    // Offsets wrap around, so a pixel may lie in the padding as long as the element that is accessed does not.
    INLINE unsigned offset(const Pixel &pixel) const {
        return pixel.image * image_stride + pixel.row * row_stride + pixel.column * column_stride;
    }
};

// Converts between the words of a dtype and floats. A word holds two elements of 16 bits.
template <typename T> struct Words;

template <> struct Words<f32> {
    static INLINE float get(const unsigned *words, int i) { return __uint_as_float(words[i]); }
    static INLINE unsigned of(float value, float) { return __float_as_uint(value); }
};

template <> struct Words<f16> {
    static INLINE float get(const unsigned *words, int i) {
        f16 low, high;
        asm("mov.b32 {%0, %1}, %2;" : "=h"(low.bits), "=h"(high.bits) : "r"(words[i / 2]));
        return i % 2 ? high.get() : low.get();
    }

    static INLINE unsigned of(float low, float high) {
        unsigned word;
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
#else
        f16 pair[2];
        pair[0].set(low), pair[1].set(high);
        word = pair[0].bits | pair[1].bits << 16;
#endif
        return word;
    }
};

template <> struct Words<bf16> {
    static INLINE float get(const unsigned *words, int i) {
        return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    }

    static INLINE unsigned of(float low, float high) {
        unsigned word;
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
#else
        bf16 pair[2];
        pair[0].set(low), pair[1].set(high);
        word = pair[0].bits | pair[1].bits << 16;
#endif
        return word;
    }
};

// WIDTH neighbouring channels of one pixel, which are accessed RUN at a time. If RUN is zero, they are all the
// same element. They stay in whole words until they are used, because unpacking them would wait for the load.
//
// Only the first `count` channels exist. That may be any number below one or from WIDTH on, and otherwise is a
// multiple of RUN. The other channels are loaded as zero, and are not stored.
template <typename T, int WIDTH, int RUN> struct Channels {
    static constexpr int STEP = RUN > 0 ? RUN : 1, ELEMENTS = RUN > 0 ? WIDTH : 1;
    static constexpr int BYTES = STEP * sizeof(T), WORDS = (ELEMENTS * sizeof(T) + 3) / 4;
    unsigned words[WORDS];

    static INLINE unsigned offset(const Image &image, unsigned channel) {
        return RUN > 1 ? channel : RUN * channel * image.channel_stride;
    }

    INLINE void load(const Image &image, unsigned first, int count) {
        EACH(word, WORDS) words[word] = 0;
        EACH(step, ELEMENTS / STEP) {
            const T *from = (const T *)image.start + first + offset(image, step * STEP);
            unsigned *to = words + step * BYTES / 4;
            if (step * STEP >= count) continue;
            if constexpr (BYTES == 16) {
                const uint4 bits = *(const uint4 *)from;
                to[0] = bits.x, to[1] = bits.y, to[2] = bits.z, to[3] = bits.w;
            } else if constexpr (BYTES == 8) {
                const uint2 bits = *(const uint2 *)from;
                to[0] = bits.x, to[1] = bits.y;
            } else if constexpr (BYTES == 4) {
                *to = *(const unsigned *)from;
            } else {
                *to |= (unsigned)*(const unsigned short *)from << step % 2 * 16;
            }
        }
    }

    INLINE void load(const Image &image, const Pixel &pixel, unsigned channel, int count) {
        load(image, image.offset(pixel) + offset(image, channel), count);
    }

    INLINE float get(int i) const { return Words<T>::get(words, RUN > 0 ? i : 0); }

    INLINE void set(const float (&values)[WIDTH]) {
        constexpr int PER_WORD = 4 / sizeof(T);
        EACH(word, WORDS) words[word] = Words<T>::of(values[word * PER_WORD], values[(word * PER_WORD + 1) % WIDTH]);
    }

    INLINE void store(const Image &image, const Pixel &pixel, unsigned channel, int count) const {
        store(image, image.offset(pixel) + offset(image, channel), count);
    }

    INLINE void store(const Image &image, unsigned first, int count) const {
        EACH(step, ELEMENTS / STEP) {
            T *to = (T *)image.start + first + offset(image, step * STEP);
            const unsigned *from = words + step * BYTES / 4;
            if (step * STEP >= count) continue;
            if constexpr (BYTES == 16) *(uint4 *)to = {from[0], from[1], from[2], from[3]};
            else if constexpr (BYTES == 8) *(uint2 *)to = {from[0], from[1]};
            else if constexpr (BYTES == 4) *(unsigned *)to = *from;
            else *(unsigned short *)to = *from >> step % 2 * 16;
        }
    }
};

INLINE unsigned shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

#if __CUDA_ARCH__ >= 800
// Starts to copy 8 channels of 16 bits to shared memory, with zeros for those from `count` on. IS_REUSED says
// that the block will soon read the same channels again, so that they are worth keeping in the L1 cache.
template <typename T, int RUN, bool IS_REUSED = false>
INLINE void copy_to_shared(unsigned to, const Image &image, unsigned first, int count) {
    if constexpr (RUN > 1) {
        EACH(step, 8 / RUN) {
            const T *from = (const T *)image.start + first + step * RUN;
            const unsigned bytes = step * RUN < count ? 2 * RUN : 0;
            if constexpr (RUN == 8 && !IS_REUSED) {
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
            } else {
                asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to + 2 * RUN * step), "l"(from),
                             "r"(bytes), "n"(2 * RUN));
            }
        }
    } else {
        Channels<T, 8, 1> chunk;
        chunk.load(image, first, count);
        asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(chunk.words[0]), "r"(chunk.words[1]),
                     "r"(chunk.words[2]), "r"(chunk.words[3]));
    }
}

// Makes the thread's copies since the last call a group.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most the PENDING latest groups of the thread's copies are incomplete.
template <int PENDING> INLINE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Adds the product of a 16 × 16 and a 16 × 8 matrix to `sums`. Each operand is spread over the warp.
template <typename T> INLINE void multiply_add(float (&sums)[4], uint4 a, unsigned b0, unsigned b1);

#define MULTIPLY_ADD(T)                                                                                   \
    template <> INLINE void multiply_add<T>(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {        \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." #T "." #T ".f32 "                                    \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                             \
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                  \
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));                                  \
    }
MULTIPLY_ADD(f16)
MULTIPLY_ADD(bf16)
#endif

// Waits for all threads of the cluster if IS_CLUSTERED, and otherwise for those of the block.
template <bool IS_CLUSTERED> INLINE void barrier() {
    if constexpr (IS_CLUSTERED) asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
    else __syncthreads();
}

// Returns the address that `own` has in the shared memory of the cluster's `block`.
template <bool IS_CLUSTERED, typename T> INLINE const T *in_block(const T *own, int block) {
    if constexpr (IS_CLUSTERED) asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(block));
    return own;
}

// The following functions serve results that are stored in 16 bits. Their errors are far below that rounding, and
// they take a fraction of the exact functions' instructions.
INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float fast_exp(float x) { return __expf(x); }

INLINE float fast_reciprocal(float x) {
    asm("rcp.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

// The reciprocal of a subnormal number would overflow, so such a divisor is scaled first.
INLINE float fast_divide(float a, float b) {
    const float scale = fabsf(b) < 0x1p-120f ? 0x1p32f : 1;
    return a * fast_reciprocal(b * scale) * scale;
}

// Returns 1 / (1 + eˣ).
INLINE float fast_logistic(float x) {
    x = 1 + fast_exp2(x * 1.44269504f);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// The polynomial is a fit to log₂(erfc(x)) / x. Near zero the subtraction would cancel, so the tangent is used.
INLINE float fast_erf(float x) {
    const float size = fminf(fabsf(x), 4);
    float exponent = 0.000103294379f;
    exponent = exponent * size - 0.00346243998f;
    exponent = exponent * size + 0.0305170229f;
    exponent = exponent * size - 0.149384775f;
    exponent = exponent * size - 0.918277482f;
    exponent = exponent * size - 1.627912f;
    const float magnitude = 1 - fast_exp2(size * exponent);
    return fabsf(x) >= 0x1p-7f ? copysignf(magnitude, x) : x * 1.12837917f;
}

INLINE float fast_maximum(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return maximum(a, b);
#endif
}

