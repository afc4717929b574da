/* Stands in for libcuda. NVIDIA's own header checks each signature, and gives each function its versioned name. */
#include <cuda.h>

#include "graphs.h"

static const Error errors[] = {
    ERROR(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
    ERROR(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
    ERROR(CUDA_ERROR_INVALID_IMAGE, "device kernel image is invalid"),
    ERROR(CUDA_ERROR_NO_BINARY_FOR_GPU, "no kernel image is available for execution on the device"),
    ERROR(CUDA_ERROR_NOT_FOUND, "named symbol not found"),
    ERROR(CUDA_ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    ERROR(CUDA_ERROR_LAUNCH_TIMEOUT, "the launch timed out and was terminated"),
    ERROR(CUDA_ERROR_DEVICE_UNAVAILABLE, "CUDA-capable device(s) is/are busy or unavailable"),
    {0},
};
static Object *primaries[8];
static __thread Object *stack[16];
static __thread int depth;

static int current_device(void) { return depth && stack[depth - 1]->kind == CONTEXT ? stack[depth - 1]->device : -1; }
int stub_current_device(void) { return current_device(); }

static int read_image(const Elf64_Ehdr *image, const char *architecture, Signature *signature) {
    if (image->e_machine != EM_CUDA || image->e_type != ET_EXEC) return INVALID_IMAGE;
    const char *release = memmem(image, image_size(image), "release ", 8);
    if (release && atoi(release + 8) > atoi(getenv("STUB_VERSION")) / 1000) return INVALID_IMAGE;
    int own = atoi(architecture + 3), wanted = image->e_flags >> (image->e_ident[EI_ABIVERSION] < 8 ? 0 : 8) & 0xFF;
    if (wanted / 10 != own / 10 || wanted > own) return NO_BINARY;
    for (int n = 0; n < image->e_shnum; n++) {
        if (strncmp(content(image, image->e_shstrndx) + section(image, n)->sh_name, ".nv.info", 8)) continue;
        /* Each entry is a format, an attribute and 16 bits, which in format 4 are the size of the words that follow. */
        const uint8_t *entry = (const uint8_t *)content(image, n), *end = entry + section(image, n)->sh_size;
        for (; entry < end; entry += 4 + (entry[0] == 4 ? entry[2] | entry[3] << 8 : 0)) {
            const uint32_t *words = (const uint32_t *)(entry + 4);
            if (entry[1] == 0x05) signature->most_threads = words[0];
            if (entry[1] == 0x11) signature->local_bytes += words[1];
            if (entry[1] == 0x17) signature->count++, signature->sizes[words[1] & 0xFFFF] = words[2] >> 18;
        }
    }
    return OK;
}

CUresult cuInit(unsigned flags) { return initialize(flags); }
CUresult cuDriverGetVersion(int *version) { return driver_version(version); }
CUresult cuGetErrorName(CUresult status, const char **name) { return describe(errors, status, name, NULL); }
CUresult cuGetErrorString(CUresult status, const char **text) { return describe(errors, status, NULL, text); }
CUresult cuDeviceGetCount(int *count) { return device_count(count); }
CUresult cuDeviceGet(CUdevice *device, int index) {
    INITIALIZED;
    DEVICE(index);
    *device = index;
    return OK;
}
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { return device_name(name, size, device); }
CUresult cuDeviceTotalMem(size_t *size, CUdevice device) { return device_memory(size, device); }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    INITIALIZED;
    DEVICE(device);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = atoi(gpus[device].architecture + 3) / 10; return OK;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = atoi(gpus[device].architecture + 3) % 10; return OK;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = gpus[device].units; return OK;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: *value = 48 << 10; return OK;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = 1024; return OK;
    default: return violation(INVALID_VALUE, __func__, "the stub lacks this attribute");
    }
}

/* A context's size counts its users. */
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    INITIALIZED;
    DEVICE(device);
    if (has_fault("busy")) return CUDA_ERROR_DEVICE_UNAVAILABLE;
    if (!primaries[device]) (primaries[device] = make(CONTEXT, NULL))->device = device;
    primaries[device]->size++;
    *context = (CUcontext)primaries[device];
    return OK;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    INITIALIZED;
    DEVICE(device);
    RULE(primaries[device], INVALID_CONTEXT, "the context was not retained");
    if (--primaries[device]->size) return OK;
    primaries[device]->kind = FREED, primaries[device] = NULL;
    stub_objects--;
    for (Object *object = objects; object < objects + made; object++)
        RULE(object->device != device || object->kind == FREED || object->kind >= NODE, OK,
             "the context goes before what it holds");
    return OK;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    INITIALIZED;
    RULE(context && ((Object *)context)->kind == CONTEXT, INVALID_CONTEXT, "the context is not live");
    RULE(depth < 16, INVALID_VALUE, "contexts are pushed and never popped");
    stack[depth++] = (Object *)context;
    return OK;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    IN_CONTEXT;
    *context = (CUcontext)stack[--depth];
    return OK;
}
CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    return create_stream(stream, flags == CU_STREAM_NON_BLOCKING);
}
CUresult cuStreamSynchronize(CUstream stream) { return synchronize(stream); }
CUresult cuStreamDestroy(CUstream stream) { return destroy(stream, STREAM); }

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    RULE(flags == CU_EVENT_DEFAULT, INVALID_VALUE, "the event is not a plain one for timing");
    return create(event, EVENT);
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent stop) {
    return elapsed(milliseconds, start, stop);
}
CUresult cuEventDestroy(CUevent event) { return destroy(event, EVENT); }
CUresult cuMemAlloc(CUdeviceptr *address, size_t size) { return allocate(address, size); }
CUresult cuMemFree(CUdeviceptr address) { return free_memory(address); }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    return copy((void *)to, from, size, 1, stream);
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    return copy(to, (void *)from, size, 0, stream);
}
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return load_module(module, image); }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return get_function(function, module, name);
}
CUresult cuModuleUnload(CUmodule module) { return destroy(module, MODULE); }

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    return function_attribute(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                              attribute == CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function);
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
    RULE(!flags, INVALID_VALUE, "the flags must be 0");
    return create(graph, GRAPH);
}

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS *kernel) {
    RULE(!kernel->kern && !kernel->ctx, INVALID_VALUE, "a function has its own context");
    const unsigned grid[] = {kernel->gridDimX, kernel->gridDimY, kernel->gridDimZ};
    const unsigned block[] = {kernel->blockDimX, kernel->blockDimY, kernel->blockDimZ};
    return add_kernel(node, graph, after, count, kernel->func, grid, block, kernel->sharedMemBytes,
                      kernel->kernelParams, kernel->extra);
}

CUresult cuGraphAddEventRecordNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                                   CUevent event) {
    WORKING;
    LIVE(event, EVENT);
    return add_node(node, (Object *)graph, after, count, (Object *)event);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    return instantiate(executable, graph, flags);
}
CUresult cuGraphUpload(CUgraphExec executable, CUstream stream) { return upload(executable, stream); }
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) { return launch(executable, stream); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return destroy(executable, EXECUTABLE); }
CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph, GRAPH); }
