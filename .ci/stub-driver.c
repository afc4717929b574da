/* The part of CUDA and HIP that has to do something: one device, whose memory is the host's. */
#include <stdlib.h>
#include <string.h>

#define ANSWER(name, type, value) \
    int name(type *answer) { *answer = value; return 0; }
#define NAME(name) \
    int name(char *text, int size) { strncpy(text, "Stub GPU", size); return 0; }
#define ALLOCATE(name) \
    int name(void **memory, size_t size) { *memory = calloc(1, size); return 0; }
#define COPY(name) \
    int name(void *to, const void *from, size_t size) { memmove(to, from, size); return 0; }

int cuInit(void) { return 0; }
ANSWER(cuDriverGetVersion, int, 13000)
ANSWER(cuDeviceGetCount, int, 1)
ANSWER(cudaGetDeviceCount, int, 1)
ANSWER(cudaGetDevice, int, 0)
ANSWER(cuDeviceTotalMem_v2, size_t, 1ul << 33)
NAME(cuDeviceGetName)
ALLOCATE(cudaMalloc)
ALLOCATE(cudaMallocHost)
COPY(cudaMemcpy)
COPY(cudaMemcpyAsync)

int hipInit(void) { return 0; }
ANSWER(hipRuntimeGetVersion, int, 70000000)
ANSWER(hipGetDeviceCount, int, 1)
ANSWER(hipGetDevice, int, 0)
ANSWER(hipDeviceTotalMem, size_t, 1ul << 33)
NAME(hipDeviceGetName)
ALLOCATE(hipMalloc)
ALLOCATE(hipHostMalloc)
COPY(hipMemcpy)
COPY(hipMemcpyAsync)
COPY(hipMemcpyWithStream)
