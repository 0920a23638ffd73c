// A compiler whose images are one line of text: their kind, the compiler's version and its flags. The
// test defines MAJOR, MINOR and ARCHITECTURES.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define IMAGE_BYTES 256

static const int architectures[] = {ARCHITECTURES};

int nvrtcVersion(int *major, int *minor) { *major = MAJOR; *minor = MINOR; return 0; }
const char *nvrtcGetErrorString(void) { return "NVRTC_ERROR"; }
int nvrtcGetNumSupportedArchs(int *count) { *count = sizeof architectures / sizeof(int); return 0; }
int nvrtcGetSupportedArchs(int *to) { memcpy(to, architectures, sizeof architectures); return 0; }
int nvrtcCreateProgram(char **program) { *program = calloc(IMAGE_BYTES, 1); return 0; }
int nvrtcDestroyProgram(char **program) { free(*program); return 0; }
int nvrtcGetCUBINSize(char *program, size_t *bytes) { *bytes = IMAGE_BYTES; return 0; }
int nvrtcGetPTXSize(char *program, size_t *bytes) { *bytes = IMAGE_BYTES; return 0; }
int nvrtcGetCUBIN(char *program, char *image) { sprintf(image, "cubin of %s", program); return 0; }
int nvrtcGetPTX(char *program, char *image) { sprintf(image, "PTX of %s", program); return 0; }

// Waits until a second compilation has started. Returns 0 if none does within a minute.
static int meets_another_compilation(void) {
    static _Atomic int started;
    started++;
    for (int polls = 0; started < 2 && polls < 60000; polls++) usleep(1000);
    return started >= 2;
}

int nvrtcCompileProgram(char *program, int count, const char **flags) {
    if (getenv("REQUIRE_PARALLEL_COMPILATION") && !meets_another_compilation()) return 11;
    program += sprintf(program, "NVRTC %d.%d", MAJOR, MINOR);
    for (int flag = 0; flag < count; flag++) {
        if (!strcmp(flags[flag], "--minimal") && MAJOR == 12 && MINOR < 4) return 5;
        program += sprintf(program, " %s", flags[flag]);
    }
    return 0;
}
