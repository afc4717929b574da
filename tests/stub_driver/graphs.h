/* Builds graphs, and does the work of streams. */
#pragma once
#include "modules.h"

static int add_node(void *handle, Object *graph, const void *after, size_t count, Object *subject) {
    LIVE(graph, GRAPH);
    RULE(!graph->subject, INVALID_VALUE, "the stub cannot change a graph that was instantiated");
    RULE(graph->last ? count == 1 && *(Object **)after == graph->last : count == 0, INVALID_VALUE,
         "a node that does not follow the last one may run beside it");
    *(Object **)handle = append(graph, make(NODE, subject));
    return OK;
}

static int add_kernel(void *handle, void *graph, const void *after, size_t count, void *function,
                      const unsigned grid[3], const unsigned block[3], unsigned shared_bytes, void **arguments,
                      void **extra) {
    WORKING;
    Object *module = (Object *)((char *)function - 1);
    LIVE(module, MODULE);
    const Signature *signature = module->signature;
    RULE(grid[0] && grid[0] <= INT32_MAX && grid[1] == 1 && grid[2] == 1, INVALID_VALUE,
         "the grid is no row of groups");
    RULE(block[0] && block[1] == 1 && block[2] == 1, INVALID_VALUE, "the block is no row of threads");
    RULE(block[0] <= signature->most_threads, INVALID_VALUE, "the block has more threads than the kernel allows");
    RULE(!shared_bytes, INVALID_VALUE, "no kernel has dynamic shared memory");
    RULE(arguments && !extra, INVALID_VALUE, "arguments go in one of the two ways");
    uint64_t *values = calloc(signature->count, sizeof *values);
    Object **used = calloc(signature->count, sizeof *used);
    for (int n = 0; n < signature->count; n++) {
        RULE(signature->sizes[n] == (n == signature->count - 1 ? 4 : 8), INVALID_VALUE,
             "the kernel does not take addresses and an int");
        /* Drivers cannot count arguments. The stub can, since ctypes keeps even an int in 8 zeroed bytes or more. */
        used[n] = memory_at(values[n] = *(uint64_t *)arguments[n], 0);
        if (signature->sizes[n] == 4)
            RULE(!used[n], INVALID_VALUE, "there are too many arguments");
        else
            RULE(used[n] && values[n] % 16 == 0, INVALID_VALUE, "an argument is no aligned address in live memory");
    }
    TRY(add_node(handle, graph, after, count, module));
    Object *node = *(Object **)handle;
    node->values = values, node->memories = used, node->groups = grid[0], node->threads = block[0];
    return OK;
}

static int instantiate(void *handle, void *graph, unsigned long long flags) {
    WORKING;
    LIVE(graph, GRAPH);
    RULE(!flags, INVALID_VALUE, "no flag is needed");
    Object *executable = *(Object **)handle = ((Object *)graph)->subject = make(EXECUTABLE, NULL);
    executable->first = ((Object *)graph)->first;
    return OK;
}

static int upload(void *executable, void *stream) {
    WORKING;
    LIVE(executable, EXECUTABLE);
    LIVE(stream, STREAM);
    return OK;
}

static int launch(void *executable, void *stream) {
    WORKING;
    LIVE(executable, EXECUTABLE);
    LIVE(stream, STREAM);
    for (Object *node = ((Object *)executable)->first; node; node = node->next)
        if (!node->values) node->subject->time = -1;
    append(stream, make(LAUNCH, executable));
    stub_graph_launches++;
    return OK;
}

static int run_node(Object *node) {
    Object *subject = node->subject;
    LIVE(subject, node->values ? MODULE : EVENT);
    if (!node->values) return subject->time = clock_milliseconds, OK;
    void *arguments[MOST_ARGUMENTS];
    for (int n = 0; n < subject->signature->count; n++) {
        RULE(!node->memories[n] || node->memories[n]->kind == MEMORY, ILLEGAL_ADDRESS, "a kernel's memory was freed");
        arguments[n] = &node->values[n];
    }
    if (has_fault("address")) return lost = ILLEGAL_ADDRESS;
    if (has_fault("timeout")) return lost = LAUNCH_TIMEOUT;
    if (subject->twin) subject->twin(arguments, node->groups, node->threads);
    clock_milliseconds += KERNEL_MILLISECONDS;
    stub_kernel_launches++;
    return OK;
}

static int synchronize(void *handle) {
    WORKING;
    LIVE(handle, STREAM);
    Object *stream = handle, *work = stream->first;
    for (stream->first = stream->last = NULL; work; work = work->next) {
        RULE(work->subject->kind != FREED, INVALID_HANDLE, "something was freed while the stream still needed it");
        if (work->kind == COPY) memcpy(work->bytes, work->source, work->size);
        if (work->kind == RECORD) work->subject->time = clock_milliseconds;
        if (work->kind != LAUNCH) continue;
        clock_milliseconds += LAUNCH_MILLISECONDS;
        for (Object *node = work->subject->first; node; node = node->next) TRY(run_node(node));
    }
    return OK;
}

static int elapsed(float *milliseconds, void *start, void *stop) {
    WORKING;
    LIVE(start, EVENT);
    LIVE(stop, EVENT);
    double from = ((Object *)start)->time, to = ((Object *)stop)->time;
    RULE(from && to, INVALID_HANDLE, "an event was never recorded");
    RULE(from > 0 && to > 0, NOT_READY, "an event was not waited for");
    *milliseconds = to - from;
    return OK;
}
