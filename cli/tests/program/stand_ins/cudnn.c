// A cuDNN that computes nothing, and knows the weights of a one-layer RNN with one gate. It refuses what
// the real library of its version refuses. The test defines VERSION.
#include <stddef.h>

enum { BAD_PARAM = 2000, NOT_SUPPORTED = 3000, FLOAT = 0, BFLOAT16 = 9 };

// The network that this thread described last.
static __thread size_t element, input, hidden;

size_t cudnnGetVersion(void) { return VERSION; }
size_t cudnnGetCudartVersion(void) { return 12000; }
const char *cudnnGetErrorString(void) { return "CUDNN_STATUS"; }

int cudnnSetRNNDescriptor_v8(void *rnn, int algorithm, int cell, int bias, int directions, int mode,
                             int type, int precision, int math, int inputs, int states) {
    element = type == FLOAT ? 4 : 2, input = inputs, hidden = states;
    return type == BFLOAT16 && VERSION < 91100 ? NOT_SUPPORTED : 0;
}

int cudnnGetRNNWeightSpaceSize(void *handle, void *rnn, size_t *bytes) {
    *bytes = hidden * (input + hidden + 2) * element;
    return 0;
}

int cudnnGetRNNWeightParams(void *handle, void *rnn, int layer, size_t bytes, size_t weights, int id,
                            void *matrix_shape, size_t *matrix, void *bias_shape, size_t *bias) {
    *matrix = weights + id * hidden * input * element;
    *bias = weights + hidden * (input + hidden + id) * element;
    return !weights && VERSION < 90100 ? BAD_PARAM : 0;
}
