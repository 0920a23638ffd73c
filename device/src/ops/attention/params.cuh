// The parameters of an attention kernel. launch.rs has the same layouts.

// A matrix for each head. The image's three outer axes are the batch, and its channels are the columns.
struct Matrices {
    Image image;
    unsigned row_stride;

    INLINE unsigned offset(const Pixel &head, unsigned row) const { return image.offset(head) + row * row_stride; }

    template <typename E> INLINE E &at(const Pixel &head, unsigned row, unsigned column) const {
        return ((E *)image.start)[offset(head, row) + column * image.channel_stride];
    }
};

struct Params {
    Matrices q, k, v, mask, output;
    double scale;
    Divisor blocks, batch[2];
    unsigned queries, keys, key_size, value_size, is_causal;

    // Returns the block's head, and sets `block` to the block's index within that head.
    INLINE Pixel head(unsigned &block) const {
        Pixel head = {blockIdx.x};
        block = blocks.split(head.image);
        head.column = batch[0].split(head.image);
        head.row = batch[1].split(head.image);
        return head;
    }

    // Returns how many keys a query attends to.
    INLINE unsigned keys_of(unsigned query) const { return is_causal ? min(keys, query + 1) : keys; }
};

