// Makes several copies in one launch. copy_table.rs defines ROWS and LAYOUTS, and has the same structs.

struct Row {
    void *to;
    const void *from;
    unsigned words;
    // The row's blocks start where those of the row before end.
    unsigned short end_block;
    unsigned char word_bytes;
    // An index into the table's layouts, or LAYOUTS for a flat copy.
    unsigned char layout;
};

struct Table {
    unsigned row_count;
    SmallAxes layouts[LAYOUTS];
    Row rows[ROWS];
};

template <typename W> INLINE void copy_row(const Table &table, const Row &row, unsigned first, unsigned step) {
    W *to = (W *)row.to;
    const W *from = (const W *)row.from;
    if (row.layout == LAYOUTS) copy_small<true>(to, from, table.layouts[0], first, step, row.words);
    else copy_small<false>(to, from, table.layouts[row.layout], first, step, row.words);
}

extern "C" __global__ void KERNEL(const __grid_constant__ Table table) {
    unsigned index = 0;
    for (unsigned end = table.row_count; index + 1 < end;) {
        const unsigned middle = (index + end) / 2;
        if (blockIdx.x < table.rows[middle - 1].end_block) end = middle;
        else index = middle;
    }
    const Row &row = table.rows[index];
    const unsigned first_block = index > 0 ? table.rows[index - 1].end_block : 0;
    const unsigned first = (blockIdx.x - first_block) * blockDim.x + threadIdx.x;
    const unsigned step = (row.end_block - first_block) * blockDim.x;
    wait_for_predecessors();
    // The first row of an empty table has words of no size.
    switch (row.word_bytes) {
    case 1: return copy_row<unsigned char>(table, row, first, step);
    case 2: return copy_row<unsigned short>(table, row, first, step);
    case 4: return copy_row<unsigned>(table, row, first, step);
    case 8: return copy_row<u64>(table, row, first, step);
    case 16: return copy_row<uint4>(table, row, first, step);
    }
}
