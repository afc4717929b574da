/* What the stubs of CUDA and HIP share: devices whose memory is the host's, and the rules that both drivers document.
 *
 * A call that breaks a rule fails, and adds a line to the file `violations` beside the library. Work waits in its
 * stream until the host waits for it, so that a missing wait or an early free shows. stub_drivers.py sets the
 * variables. The including file defines `current_device` and `read_image`. */
#pragma once
#include <dlfcn.h>
#include <elf.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define MOST_ARGUMENTS 128
#define PAGE 4096
#define KERNEL_MILLISECONDS 1.0
#define LAUNCH_MILLISECONDS 0.25

enum {
    OK,
    INVALID_VALUE,
    OUT_OF_MEMORY,
    NOT_INITIALIZED,
    NO_DEVICE = 100,
    INVALID_DEVICE,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT,
    NO_BINARY = 209,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    LAUNCH_TIMEOUT = 702
};
typedef enum { FREED, CONTEXT, STREAM, EVENT, MEMORY, MODULE, GRAPH, EXECUTABLE, NODE, COPY, LAUNCH, RECORD } Kind;

typedef struct {
    char name[64], architecture[64];
    int units, memory_mib;
} Gpu;
typedef struct {
    int count, sizes[MOST_ARGUMENTS], most_threads, local_bytes;
} Signature;
typedef struct Object Object;
struct Object {
    Kind kind;
    int device;
    Object *first, *last, *next; /* a stream's work or a graph's nodes, and this one's successor among them */
    Object *subject; /* the module, event, graph or memory that a node or a piece of work uses */
    char *bytes, *source; /* a memory, a module's image, or a copy's two ends */
    size_t size;
    double time; /* of an event: 0 if never recorded, and negative while that is pending */
    Signature *signature;
    void (*twin)(void **arguments, unsigned groups, unsigned threads);
    uint64_t *values;
    Object **memories;
    unsigned groups, threads;
};

static int current_device(void);
static int read_image(const Elf64_Ehdr *image, const char *architecture, Signature *signature);

int stub_objects, stub_graph_launches, stub_kernel_launches;
static Object objects[1 << 20], *memories[1 << 16];
static size_t made, memory_count, used_bytes[8];
static Gpu gpus[8];
static int gpu_count, is_initialized, lost;
static double clock_milliseconds = 1;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void unlock(int *held) { pthread_mutex_unlock(&lock); }
#define TRY(call) \
    do { \
        int status = (call); \
        if (status) return status; \
    } while (0)
#define RULE(holds, status, text) \
    do { \
        if (!(holds)) return violation(status, __func__, text); \
    } while (0)
#define INITIALIZED \
    __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock); \
    RULE(is_initialized, NOT_INITIALIZED, "the driver was not initialized")
#define IN_CONTEXT \
    INITIALIZED; \
    RULE(current_device() >= 0, INVALID_CONTEXT, "the thread has no context")
#define WORKING \
    IN_CONTEXT; \
    TRY(lost)
#define LIVE(handle, wanted) \
    RULE(is_live(handle, wanted), INVALID_HANDLE, #handle " is no live " #wanted " of the current device")
#define DEVICE(index) RULE(index >= 0 && index < gpu_count, INVALID_DEVICE, "there is no such device")

static const char *beside_library(const char *name) {
    static __thread char path[4096];
    Dl_info library;
    dladdr(&made, &library);
    snprintf(path, sizeof path, "%.*s/%s", (int)(strrchr(library.dli_fname, '/') - library.dli_fname),
             library.dli_fname, name);
    return path;
}

static int violation(int status, const char *function, const char *text) {
    FILE *log = fopen(beside_library("violations"), "a");
    fprintf(log ?: stderr, "%s: %s\n", function, text);
    if (log) fclose(log);
    return status;
}

static int has_fault(const char *name) { return !strcmp(getenv("STUB_FAULT") ?: "", name); }

static int is_live(const void *handle, Kind kind) {
    const Object *object = handle;
    return object >= objects && object < objects + made && object->kind == kind && object->device == current_device();
}

/* No handle is given out twice, so that a stale one is never mistaken for a live one. */
static void *make(Kind kind, Object *subject) {
    if (made == sizeof objects / sizeof *objects) abort();
    objects[made] = (Object){.kind = kind, .device = current_device(), .subject = subject};
    stub_objects += kind < NODE;
    return &objects[made++];
}

static Object *append(Object *list, Object *item) {
    *(list->last ? &list->last->next : &list->first) = item;
    return list->last = item;
}

/* A lost context still lets go of what it has, but says that it is lost. */
static int destroy(void *handle, Kind kind) {
    IN_CONTEXT;
    LIVE(handle, kind);
    Object *object = handle;
    if (kind == MEMORY) { /* its addresses stay taken, and touching them is a crash */
        mmap(object->bytes, object->size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0);
        used_bytes[object->device] -= object->size;
    }
    object->kind = FREED;
    stub_objects--;
    return lost;
}

static int initialize(unsigned flags) {
    __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock);
    RULE(!flags, INVALID_VALUE, "the flags must be 0");
    const char *text = getenv("STUB_GPUS");
    int length;
    for (Gpu *gpu = gpus; gpu_count = gpu - gpus, sscanf(text, "%63[^,],%63[^,],%d,%d;%n", gpu->name, gpu->architecture,
                                                         &gpu->units, &gpu->memory_mib, &length) == 4;
         gpu++)
        text += length;
    is_initialized = gpu_count > 0;
    return is_initialized ? OK : NO_DEVICE;
}

static int driver_version(int *version) {
    *version = atoi(getenv("STUB_VERSION"));
    return OK;
}
static int device_count(int *count) {
    INITIALIZED;
    *count = gpu_count;
    return OK;
}
static int device_name(char *name, int size, int index) {
    INITIALIZED;
    DEVICE(index);
    snprintf(name, size, "%s", gpus[index].name);
    return OK;
}
static int device_memory(size_t *size, int index) {
    INITIALIZED;
    DEVICE(index);
    *size = (size_t)gpus[index].memory_mib << 20;
    return OK;
}
static int create(void *handle, Kind kind) {
    WORKING;
    *(void **)handle = make(kind, NULL);
    return OK;
}

static int create_stream(void *stream, int is_non_blocking) {
    RULE(is_non_blocking, INVALID_VALUE, "the stream would wait for other libraries' work");
    return create(stream, STREAM);
}

/* Memory */

static Object *memory_at(uint64_t address, size_t size) {
    for (size_t n = memory_count; n--;) {
        uint64_t start = (uint64_t)memories[n]->bytes;
        if (address >= start && address + size <= start + memories[n]->size)
            return is_live(memories[n], MEMORY) ? memories[n] : NULL;
    }
    return NULL;
}

static int allocate(void *address, size_t size) {
    WORKING;
    RULE(size, INVALID_VALUE, "the size is 0");
    if (has_fault("memory") || used_bytes[current_device()] + size > (size_t)gpus[current_device()].memory_mib << 20)
        return OUT_OF_MEMORY;
    Object *memory = memories[memory_count++] = make(MEMORY, NULL);
    memory->bytes = mmap(NULL, size + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    mprotect(memory->bytes, memory->size = size, PROT_READ | PROT_WRITE);
    used_bytes[memory->device] += size;
    *(void **)address = memset(memory->bytes, 0xFF, size); /* NaN, for whoever counts on zeros */
    return OK;
}

static int free_memory(uint64_t address) {
    Object *memory;
    {
        IN_CONTEXT;
        memory = memory_at(address, 1);
        RULE(memory && (uint64_t)memory->bytes == address, INVALID_VALUE, "no live memory starts there");
    }
    return destroy(memory, MEMORY);
}

static int copy(void *to, const void *from, size_t size, int is_to_device, void *stream) {
    WORKING;
    LIVE(stream, STREAM);
    Object *memory = memory_at((uint64_t)(is_to_device ? to : from), size);
    RULE(memory, INVALID_VALUE, "the copy leaves the device's live memory");
    RULE(!memory_at((uint64_t)(is_to_device ? from : to), 1), INVALID_VALUE, "the host's end is on the device");
    Object *work = append(stream, make(COPY, memory));
    work->bytes = to, work->source = (char *)from, work->size = size;
    return OK;
}

/* Errors. Each row is a status, its name and its text. */

typedef struct {
    int status;
    const char *name, *text;
} Error;

static int describe(const Error *errors, int status, const char **name, const char **text) {
    while (errors->status && errors->status != status) errors++;
    *(name ?: text) = name ? errors->name : errors->text;
    return errors->status ? OK : INVALID_VALUE;
}
#define ERROR(name, text) {name, #name, text}
