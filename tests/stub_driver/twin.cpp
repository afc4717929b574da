// Runs KERNEL, whose CUDA C is in KERNEL_FILE, on the host. A group's waves take turns, each up to its next barrier.
#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __device__
#define __launch_bounds__(...)
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN
#define VECTOR(type) \
    struct alignas(4 * sizeof(type)) type##4 { type x, y, z, w; }; \
    static type##4 make_##type##4(type x, type y, type z, type w) { return {x, y, z, w}; }

typedef unsigned uint;
typedef unsigned short ushort;
typedef _Float16 half;
VECTOR(float) VECTOR(half) VECTOR(int) VECTOR(uint) static half __float2half_rn(float x) { return x; }
struct alignas(8) uint2 { uint x, y; };
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static float max(float a, float b) { return fmaxf(a, b); }
static float min(float a, float b) { return fminf(a, b); }
static int max(int a, int b) { return a > b ? a : b; }
static int min(int a, int b) { return a < b ? a : b; }

static struct {
    unsigned x;
} blockIdx, threadIdx;
static struct {
    ucontext_t context;
    bool is_done, awaits_wave;
    char stack[1 << 16];
} fibers[1024];
static ucontext_t scheduler;
static void **arguments;

static void __syncthreads() { swapcontext(&fibers[threadIdx.x].context, &scheduler); }
// These two are in kernels that were written for Radeons.
static void workgroup_barrier() { __syncthreads(); }
static float settled(float x) { return x; }


static void await_wave() {
    fibers[threadIdx.x].awaits_wave = true;
    __syncthreads();
    fibers[threadIdx.x].awaits_wave = false;
}

#include "matrix_units.h"

template <class... Types, size_t... places>
static void call(void (*kernel)(Types...), std::index_sequence<places...>) {
    kernel(*(Types *)arguments[places]...);
}
template <class... Types>
static void call(void (*kernel)(Types...)) {
    call(kernel, std::index_sequence_for<Types...>());
}

#include KERNEL_FILE

static void run_thread() {
    call(KERNEL);
    fibers[threadIdx.x].is_done = true;
}

extern "C" void launch(void **given, unsigned groups, unsigned threads) {
    arguments = given;
    for (blockIdx.x = 0; blockIdx.x < groups; blockIdx.x++) {
        for (unsigned n = 0; n < threads; n++) {
            getcontext(&fibers[n].context);
            fibers[n].context.uc_stack = {fibers[n].stack, 0, sizeof fibers[n].stack};
            fibers[n].context.uc_link = &scheduler;
            fibers[n].is_done = false;
            makecontext(&fibers[n].context, run_thread, 0);
        }
        for (unsigned running = threads; running;)
            for (unsigned first = running = 0; first < threads; first += WAVE) do
                for (threadIdx.x = first; threadIdx.x < first + WAVE && threadIdx.x < threads; threadIdx.x++) {
                    if (!fibers[threadIdx.x].is_done) swapcontext(&scheduler, &fibers[threadIdx.x].context), running++;
                }
            while (fibers[first].awaits_wave);
    }
}
