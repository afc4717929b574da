/* Stands in for libamdhip64. AMD's own header checks each signature. With -DHIP_5 it lacks what HIP 6 added. */
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

#include "graphs.h"

#if HIP_VERSION_MAJOR < 6 /* as in Debian 12 */
typedef hipDeviceProp_t hipDeviceProp_tR0000;
typedef struct {
    char before[1160], gcnArchName[256], after[56];
} hipDeviceProp_tR0600;
#else
#include <hip/hip_deprecated.h>
#undef hipGetDeviceProperties
#endif

static const Error errors[] = {
    ERROR(hipErrorInvalidValue, "invalid argument"),
    ERROR(hipErrorOutOfMemory, "out of memory"),
    ERROR(hipErrorInvalidImage, "device kernel image is invalid"),
    ERROR(hipErrorNoBinaryForGpu, "no kernel image is available for execution on the device"),
    ERROR(hipErrorNotFound, "named symbol not found"),
    ERROR(hipErrorIllegalAddress, "an illegal memory access was encountered"),
    ERROR(hipErrorLaunchTimeOut, "the launch timed out and was terminated"),
    {0},
};
static __thread int chosen, last_error;

static int current_device(void) { return chosen; }
int stub_current_device(void) { return chosen; }
static int noted(int status) { return last_error = status ?: last_error, status; }

/* Where the value of a key starts, in the MessagePack that describes the kernel. */
static const uint8_t *value_of(const char *key, const void *from, const void *end) {
    const uint8_t *found = memmem(from, (const char *)end - (const char *)from, key, strlen(key));
    return found ? found + strlen(key) : NULL;
}

static int number(const uint8_t *value) {
    return value[0] == 0xCC ? value[1] : value[0] == 0xCD ? value[1] << 8 | value[2] : value[0];
}

static int read_image(const Elf64_Ehdr *image, const char *architecture, Signature *signature) {
    if (image->e_machine != EM_AMDGPU) return INVALID_IMAGE;
    RULE(image->e_type == ET_DYN, INVALID_IMAGE, "the object was not linked");
    const void *end = (const char *)image + image_size(image);
    const uint8_t *target = value_of("-gfx", image, end) - strlen("gfx");
    if (memcmp(target, architecture, strcspn(architecture, ":"))) return NO_BINARY;
    signature->most_threads = number(value_of(".max_flat_workgroup_size", image, end));
    signature->local_bytes = number(value_of(".private_segment_fixed_size", image, end));
    for (const uint8_t *size = (const uint8_t *)image; (size = value_of("\xa5.size", size, end));)
        if (memcmp(value_of(".value_kind", size, end) + 1, "hidden_", 7))
            signature->sizes[signature->count++] = number(size);
    return OK;
}

hipError_t hipInit(unsigned flags) { return noted(initialize(flags)); }
hipError_t hipRuntimeGetVersion(int *version) { return driver_version(version); }
hipError_t hipDrvGetErrorName(hipError_t status, const char **name) { return describe(errors, status, name, NULL); }
hipError_t hipDrvGetErrorString(hipError_t status, const char **text) { return describe(errors, status, NULL, text); }
hipError_t hipGetLastError(void) {
    int status = last_error;
    last_error = OK;
    return status;
}
hipError_t hipGetDeviceCount(int *count) { return device_count(count); }
hipError_t hipDeviceGetName(char *name, int size, hipDevice_t device) { return device_name(name, size, device); }
hipError_t hipDeviceTotalMem(size_t *size, hipDevice_t device) { return device_memory(size, device); }
hipError_t hipGetDevice(int *device) {
    INITIALIZED;
    *device = chosen;
    return OK;
}
hipError_t hipSetDevice(int device) {
    INITIALIZED;
    DEVICE(device);
    chosen = device;
    return OK;
}

#define PROPERTIES(function, type) \
    hipError_t function(type *properties, int device) { \
        INITIALIZED; \
        DEVICE(device); \
        memset(properties, '?', sizeof *properties); \
        strcpy(properties->gcnArchName, gpus[device].architecture); \
        return OK; \
    }
PROPERTIES(hipGetDeviceProperties, hipDeviceProp_tR0000)
#ifndef HIP_5
PROPERTIES(hipGetDevicePropertiesR0600, hipDeviceProp_tR0600)
#endif

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device) {
    INITIALIZED;
    DEVICE(device);
    switch (attribute) {
    case hipDeviceAttributeIntegrated: *value = !!strstr(gpus[device].name, "Ryzen"); return OK;
    case hipDeviceAttributeMultiprocessorCount: *value = gpus[device].units; return OK;
    case hipDeviceAttributeMaxSharedMemoryPerBlock: *value = 64 << 10; return OK;
    default: return violation(INVALID_VALUE, __func__, "the stub lacks this attribute");
    }
}

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) {
    return noted(create_stream(stream, flags == hipStreamNonBlocking));
}
hipError_t hipStreamSynchronize(hipStream_t stream) { return noted(synchronize(stream)); }
hipError_t hipStreamDestroy(hipStream_t stream) { return destroy(stream, STREAM); }

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
    RULE(flags == hipEventDefault, INVALID_VALUE, "the event is not a plain one for timing");
    return create(event, EVENT);
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    WORKING;
    LIVE(event, EVENT);
    LIVE(stream, STREAM);
    append((Object *)stream, make(RECORD, (Object *)event))->subject->time = -1;
    return OK;
}

hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t start, hipEvent_t stop) {
    return elapsed(milliseconds, start, stop);
}
hipError_t hipEventDestroy(hipEvent_t event) { return destroy(event, EVENT); }
hipError_t hipMalloc(void **address, size_t size) { return noted(allocate(address, size)); }
hipError_t hipFree(void *address) { return free_memory((uint64_t)address); }
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, void *from, size_t size, hipStream_t stream) {
    return copy(to, from, size, 1, stream);
}
hipError_t hipMemcpyDtoHAsync(void *to, hipDeviceptr_t from, size_t size, hipStream_t stream) {
    return copy(to, from, size, 0, stream);
}
hipError_t hipModuleLoadData(hipModule_t *module, const void *image) { return noted(load_module(module, image)); }
hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
    return noted(get_function(function, module, name));
}
hipError_t hipModuleUnload(hipModule_t module) { return destroy(module, MODULE); }

hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute attribute, hipFunction_t function) {
    return function_attribute(value, attribute == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                              attribute == HIP_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function);
}

hipError_t hipGraphCreate(hipGraph_t *graph, unsigned flags) {
    RULE(!flags, INVALID_VALUE, "the flags must be 0");
    return create(graph, GRAPH);
}

hipError_t hipGraphAddKernelNode(hipGraphNode_t *node, hipGraph_t graph, const hipGraphNode_t *after, size_t count,
                                 const hipKernelNodeParams *kernel) {
    const unsigned grid[] = {kernel->gridDim.x, kernel->gridDim.y, kernel->gridDim.z};
    const unsigned block[] = {kernel->blockDim.x, kernel->blockDim.y, kernel->blockDim.z};
    return add_kernel(node, graph, after, count, kernel->func, grid, block, kernel->sharedMemBytes,
                      kernel->kernelParams, kernel->extra);
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t *executable, hipGraph_t graph, unsigned long long flags) {
    return instantiate(executable, graph, flags);
}
hipError_t hipGraphUpload(hipGraphExec_t executable, hipStream_t stream) { return upload(executable, stream); }
hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream) { return launch(executable, stream); }
hipError_t hipGraphExecDestroy(hipGraphExec_t executable) { return destroy(executable, EXECUTABLE); }
hipError_t hipGraphDestroy(hipGraph_t graph) { return destroy(graph, GRAPH); }
