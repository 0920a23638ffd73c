// A small channels-last convolution as a matrix product on tensor cores: rows are output pixels, columns
// are filters, and the depth runs over taps and channels. It follows these definitions from spec.rs:
//
//   T, MMA                                  the dtype, and its name in PTX
//   WARP_ROWS, WARP_COLUMNS                 the part of the result that a warp sums
//   WARPS_DOWN, WARPS_ACROSS                a block's warps along the rows and the columns
//   WARPS_DEEP, BLOCKS_DEEP                 the warps, and the blocks of a cluster, that share the depth
//   STAGES                                  the steps whose loads are in flight at once
//   TENSORS, NUMBERS                        how many of each the epilogue reads
//   EACH_TENSOR(DO)                         calls DO(index, dtype) for each of those tensors
//   EPILOGUE                                statements that replace `value`, the `i`th sum of a unit
//
// Operands go straight from the cache to registers. A sum does not care about the order of its terms,
// so each thread loads a chunk of 8 channels and hands it to two products as if it were their fragment.
// Filters are assigned so that each thread ends with 8 neighbouring channels of a pixel: a *unit*.

constexpr int CHUNK = 8, CHUNKS_PER_STEP = 4;
constexpr int ROWS = WARP_ROWS / 8, COLUMNS = WARP_COLUMNS / 8, UNITS = ROWS * COLUMNS / 4;
constexpr int TILES = WARPS_DOWN * WARPS_ACROSS, WARPS = TILES * WARPS_DEEP;
constexpr int PARTS = WARPS_DEEP * BLOCKS_DEEP, OWN_UNITS = (UNITS + PARTS - 1) / PARTS;

typedef Packet<T, CHUNK> Chunk;

// The following structs have the same layouts in launch.rs.
struct Divisor {
    unsigned value, multiplier, shift;

    // Divides `index`, which is below 2³¹, and returns the remainder.
    INLINE unsigned split(unsigned &index) const {
        unsigned whole = index;
        index = (u64)whole * multiplier >> shift;
        return whole - index * value;
    }
};

struct Image {
    T *start;
    unsigned image_stride, row_stride, pixel_stride;
};

struct Params {
    Image x, y, residual;
    const T *filter, *bias;
    Divisor blocks_across, output_width, output_height, chunks_per_tap, filter_width;
    unsigned pixels, filters, chunks, height, width, stride[2], dilation[2], before[2];
};

// A tensor of the epilogue. Its stride is zero along each axis that it is broadcast over.
struct Tensor {
    u64 start, image_stride, row_stride, pixel_stride, channel_stride, has_chunks;
};

struct Epilogue {
    Tensor tensors[TENSORS + 1];
    Number numbers[NUMBERS + 1];
};

struct Pixel {
    unsigned image, row, column;

    INLINE Pixel(const Params &params, unsigned index) : image(index) {
        column = params.output_width.split(image);
        row = params.output_height.split(image);
    }

    template <typename Layout> INLINE unsigned offset(const Layout &in) const {
        return image * (unsigned)in.image_stride + row * (unsigned)in.row_stride + column * (unsigned)in.pixel_stride;
    }
};

INLINE uint4 load_if(bool is_wanted, const T *start, unsigned offset) {
    return is_wanted ? *(const uint4 *)(start + offset) : uint4{};
}

struct Stage {
    uint4 pixels[ROWS], filters[COLUMNS];
};

INLINE void multiply_add(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." MMA "." MMA ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// One thread's share of a warp's tile.
struct Product {
    // For each row, these locate the first tap. Coordinates in the padding wrap around, and so are too large.
    unsigned offsets[ROWS], tops[ROWS], lefts[ROWS];
    // For each column, this is the offset at which its filter starts.
    unsigned filters[COLUMNS];
    float sums[ROWS / 2][COLUMNS][4] = {};

    // Rows and columns past the end repeat the last one, and are never stored.
    INLINE Product(const Params &params, unsigned first_row, unsigned first_column, unsigned quad) {
        EACH(i, ROWS) {
            Pixel corner(params, min(first_row + 8 * i + quad, params.pixels - 1));
            tops[i] = corner.row = corner.row * params.stride[0] - params.before[0];
            lefts[i] = corner.column = corner.column * params.stride[1] - params.before[1];
            offsets[i] = corner.offset(params.x);
        }
        EACH(j, COLUMNS) {
            unsigned filter = first_column + j / 4 * 32 + quad / 2 * 8 + j % 4 * 2 + quad % 2;
            filters[j] = min(filter, params.filters - 1) * params.chunks * CHUNK;
        }
    }

    INLINE void load(const Params &params, unsigned chunk, Stage &stage) const {
        const bool exists = chunk < params.chunks;
        unsigned tap = chunk;
        const unsigned channel = params.chunks_per_tap.split(tap) * CHUNK;
        const unsigned right = params.filter_width.split(tap) * params.dilation[1], down = tap * params.dilation[0];
        const unsigned offset = down * params.x.row_stride + right * params.x.pixel_stride + channel;
        EACH(j, COLUMNS) stage.filters[j] = load_if(exists, params.filter, filters[j] + chunk * CHUNK);
        EACH(i, ROWS) {
            bool is_inside = exists & tops[i] + down < params.height & lefts[i] + right < params.width;
            stage.pixels[i] = load_if(is_inside, params.x.start, offsets[i] + offset);
        }
    }

    INLINE void add(const Stage &stage) {
        EACH(i, ROWS / 2) {
            const uint4 upper = stage.pixels[2 * i], lower = stage.pixels[2 * i + 1];
            EACH(j, COLUMNS) {
                const uint4 filter = stage.filters[j];
                multiply_add(sums[i][j], {upper.x, lower.x, upper.y, lower.y}, filter.x, filter.y);
                multiply_add(sums[i][j], {upper.z, lower.z, upper.w, lower.w}, filter.z, filter.w);
            }
        }
    }

    // Returns half of the channels of one unit.
    INLINE float4 half_of(int unit, int half) const {
        const int row = unit % ROWS, at = row % 2 * 2, column = unit / ROWS * 4 + 2 * half;
        const float *first = sums[row / 2][column], *second = sums[row / 2][column + 1];
        return {first[at], first[at + 1], second[at], second[at + 1]};
    }
};

// One unit of a tensor of the epilogue. It stays in whole words until it is used, because unpacking it
// would wait for the load.
template <typename E> struct Unit {
    uint4 words[sizeof(E) / 2];

    INLINE void load(const Tensor &tensor, const Pixel &pixel, unsigned channel, bool exists) {
        EACH(i, sizeof(E) / 2) words[i] = uint4{};
        if (!exists) return;
        const E *first = (const E *)tensor.start + (pixel.offset(tensor) + channel * (unsigned)tensor.channel_stride);
        if (tensor.has_chunks) {
            EACH(i, sizeof(E) / 2) words[i] = ((const uint4 *)first)[i];
        } else {
            EACH(i, CHUNK) ((E *)words)[i] = first[i * (unsigned)tensor.channel_stride];
        }
    }

    INLINE float get(int i) const { return ((const E *)words)[i].get(); }
};

// Where one unit of the result goes, and the other values that it is computed from.
struct Output {
    T *address;
    uint4 bias, residual;
#define DECLARE(index, E) Unit<E> tensor_##index;
    EACH_TENSOR(DECLARE)

    INLINE void prepare(const Params &params, const Epilogue &epilogue, unsigned row, unsigned channel,
                        bool is_own) {
        const bool exists = is_own & row < params.pixels & channel < params.filters;
        const Pixel pixel(params, row);
        address = exists ? params.y.start + pixel.offset(params.y) + channel : nullptr;
        bias = load_if(exists && params.bias, params.bias, channel);
        residual = load_if(exists && params.residual.start, params.residual.start,
                           pixel.offset(params.residual) + channel);
#define LOAD(index, E) tensor_##index.load(epilogue.tensors[index], pixel, channel, exists);
        EACH_TENSOR(LOAD)
    }

    INLINE void store(const Epilogue &epilogue, float4 low, float4 high) const {
        typedef float real;
        const float sums[CHUNK] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        const Chunk shift = *(const Chunk *)&bias, earlier = *(const Chunk *)&residual;
        Chunk result;
        EACH(i, CHUNK) {
            real value = sums[i] + earlier.elements[i].get() + shift.elements[i].get();
            EPILOGUE
            result.elements[i].set(value);
        }
        if (address) *(uint4 *)address = *(const uint4 *)&result;
    }
};

#if BLOCKS_DEEP > 1
INLINE void barrier() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }
INLINE const float4 *in_block(const float4 *own, int block) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(block));
    return own;
}
#else
INLINE void barrier() { __syncthreads(); }
INLINE const float4 *in_block(const float4 *own, int) { return own; }
#endif

// Brings the filters to the L2 cache, which is coherent, so this may happen while they are written.
INLINE void prefetch_filters(const Params &params) {
    const unsigned lines = ((u64)params.filters * params.chunks + 7) / 8;
    for (unsigned line = blockIdx.x * blockDim.x + threadIdx.x; line < lines; line += gridDim.x * blockDim.x) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"((const char *)params.filter + 128ull * line));
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    KERNEL(const __grid_constant__ Params params, const __grid_constant__ Epilogue epilogue) {
    const unsigned lane = threadIdx.x % 32, quad = lane / 4, warp = threadIdx.x / 32, tile = warp % TILES;
    const unsigned part = warp / TILES * BLOCKS_DEEP + blockIdx.x % BLOCKS_DEEP;
    unsigned down = blockIdx.x / BLOCKS_DEEP;
    const unsigned across = params.blocks_across.split(down);
    const unsigned first_row = (down * WARPS_DOWN + tile % WARPS_DOWN) * WARP_ROWS;
    const unsigned first_column = (across * WARPS_ACROSS + tile / WARPS_DOWN) * WARP_COLUMNS;
    prefetch_filters(params);
    Product product(params, first_row, first_column, quad);
    wait_for_predecessors();

    constexpr unsigned STEP = PARTS * CHUNKS_PER_STEP;
    Stage stages[STAGES];
    EACH(i, STAGES) product.load(params, part * CHUNKS_PER_STEP + i * STEP + lane % 4, stages[i]);
    Output outputs[OWN_UNITS];
    auto prepare = [&](int own) {
        const unsigned unit = own * PARTS + (PARTS > 1 ? part : 0);
        const unsigned channel = first_column + unit / ROWS * 32 + lane % 4 * CHUNK;
        outputs[own].prepare(params, epilogue, first_row + unit % ROWS * 8 + quad, channel, unit < UNITS);
    };
    // Where registers allow, the inputs of the epilogue arrive during the product. Otherwise they arrive
    // together after it, or a unit at a time if there are very many.
    constexpr bool IS_PREPARED_FIRST = OWN_UNITS <= 2 && OWN_UNITS * TENSORS <= 4;
    constexpr bool IS_PREPARED_LAST = OWN_UNITS * TENSORS > 8;
    if (IS_PREPARED_FIRST) EACH(own, OWN_UNITS) prepare(own);
    for (unsigned first = part * CHUNKS_PER_STEP; first < params.chunks; first += STAGES * STEP) {
        EACH(i, STAGES) {
            if (first + i * STEP >= params.chunks) break;
            product.add(stages[i]);
            const unsigned next = first + (STAGES + i) * STEP;
            if (next < params.chunks) product.load(params, next + lane % 4, stages[i]);
        }
    }
    if (!IS_PREPARED_FIRST && !IS_PREPARED_LAST) EACH(own, OWN_UNITS) prepare(own);

    if (PARTS == 1) {
        EACH(unit, OWN_UNITS) {
            if (IS_PREPARED_LAST) prepare(unit);
            outputs[unit].store(epilogue, product.half_of(unit, 0), product.half_of(unit, 1));
        }
        return;
    }
    // Partial sums are added in one fixed order, so results are reproducible.
    __shared__ float4 parts[PARTS > 1 ? WARPS : 1][PARTS > 1 ? UNITS : 1][2][32];
    EACH(unit, UNITS) EACH(half, 2) parts[warp][unit][half][lane] = product.half_of(unit, half);
    barrier();
    EACH(own, OWN_UNITS) {
        const unsigned unit = own * PARTS + part;
        if (unit >= UNITS) break;
        float4 totals[2] = {};
        EACH(block, BLOCKS_DEEP) EACH(deep, WARPS_DEEP) EACH(half, 2) {
            const float4 term = *in_block(&parts[deep * TILES + tile][unit][half][lane], block);
            float4 &total = totals[half];
            total = {total.x + term.x, total.y + term.y, total.z + term.z, total.w + term.w};
        }
        if (IS_PREPARED_LAST) prepare(own);
        outputs[own].store(epilogue, totals[0], totals[1]);
    }
    // No block may exit while another still reads its shared memory.
    if (BLOCKS_DEEP > 1) barrier();
}
