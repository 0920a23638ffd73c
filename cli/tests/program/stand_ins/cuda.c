// A driver with one GPU that finishes all work at once and computes nothing. The test defines VERSION,
// MAJOR, MINOR and VIRTUAL_MEMORY. Each image that is loaded is printed to standard error.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define MEMORY (1ul << 30)

int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGetName(char *name) { strcpy(name, "Stand-in GPU"); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes) { *bytes = MEMORY; return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = *total = MEMORY; return 0; }
int cuMemGetAllocationGranularity(size_t *page) { *page = 2 << 20; return 0; }
int cuMemHostAlloc(void **start, size_t bytes) { return posix_memalign(start, 4096, bytes) ? 2 : 0; }
int cuMemFreeHost(void *start) { free(start); return 0; }
int cuMemAddressFree(void *start, size_t bytes) { return munmap(start, bytes) ? 1 : 0; }
int cuOccupancyMaxActiveClusters(int *count) { *count = 1; return 0; }
int cuEventElapsedTime(float *milliseconds) { *milliseconds = 0.01; return 0; }

int cuGetErrorName(int status, const char **name) {
    *name = status == 919 ? "CUDA_ERROR_FABRIC_NOT_READY" : NULL;
    return *name ? 0 : 1;
}

int cuDeviceGetAttribute(int *value, int attribute) {
    switch (attribute) {
    case 16: *value = 4; return 0; // Multiprocessors.
    case 75: *value = MAJOR; return 0;
    case 76: *value = MINOR; return 0;
    case 97: *value = 96 << 10; return 0; // Shared memory of a block.
    case 102: *value = VIRTUAL_MEMORY; return 0;
    default: return 1;
    }
}

int cuMemAddressReserve(void **start, size_t bytes) {
    if (!VIRTUAL_MEMORY) return 801;
    *start = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *start == MAP_FAILED ? 2 : 0;
}

int cuStreamGetCaptureInfo_v3(void *stream, int *is_active, void *id, void *graph, void ***nodes, void *edges,
                              size_t *count) {
    static void *node;
    *is_active = 1, *nodes = &node, *count = 1;
    return 0;
}

int cuModuleLoadData(void **module, const char *image) {
    fprintf(stderr, "loaded %s\n", image);
    return 0;
}

int cuLaunchKernelEx(void) {
    static int launches;
    if (!__sync_fetch_and_add(&launches, 1)) fputs("launched a kernel with attributes\n", stderr);
    return 0;
}

int cuGraphLaunch(void) {
    static int launches;
    if (!__sync_fetch_and_add(&launches, 1)) fputs("launched a graph\n", stderr);
    return 0;
}
