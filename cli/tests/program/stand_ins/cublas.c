// A cuBLAS that computes nothing. The test defines MAJOR.
const char *cublasGetStatusName(void) { return "CUBLAS_STATUS"; }
int cublasGetProperty(int property, int *value) { *value = property == 0 ? MAJOR : 0; return 0; }
