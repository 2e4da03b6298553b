/* A mock CUDA runtime: one device, in host memory. cuda_kernels.py makes every other function a no-op. */

#include <malloc.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICE_TO_DEVICE = 3, COPY_KIND_COUNT = 5 };

size_t allocated_bytes, copied_bytes[COPY_KIND_COUNT];

int cudaGetDeviceCount(int *count) {
    *count = 1;
    return 0;
}

int cudnnCreate(void **handle) {
    *handle = &allocated_bytes; /* The provider rejects a null handle. */
    return 0;
}

int cudaMalloc(void **address, size_t size) {
    allocated_bytes += malloc_usable_size(*address = calloc(1, size));
    return 0;
}

int cudaFree(void *address) {
    allocated_bytes -= malloc_usable_size(address);
    free(address);
    return 0;
}

int cudaMallocHost(void **address, size_t size) {
    *address = calloc(1, size);
    return 0;
}

int cudaMemcpy(void *target, const void *source, size_t size, int kind) {
    copied_bytes[kind] += size;
    /* No kernel runs, so such a copy has no use, and would only make the system back the pages. */
    if (kind != DEVICE_TO_DEVICE) {
        memcpy(target, source, size);
    }
    return 0;
}

int cudaMemcpyAsync(void *target, const void *source, size_t size, int kind) {
    return cudaMemcpy(target, source, size, kind);
}
