/* A layer for OpenCL's loader that passes PoCL's devices off as GPUs, on which OpenVINO's real GPU plugin then runs its
 * plain kernels. The first is a Radeon as AMD's driver describes it, and the others are Intel's. */
#include <stdint.h>
#include <string.h>

enum { TYPE = 0x1000, VENDOR_ID = 0x1001, NAME = 0x102B, EXTENSIONS = 0x1030, UUID = 0x106A, BOARD_NAME = 0x4038 };
enum { LUID = 0x106D, IP_VERSION = 0x4250, INVALID_VALUE = -30, GPU = 4, LAYER_API_VERSION = 0x4240, MOST_FUNCTIONS = 512 };

static union {
    void *all[MOST_FUNCTIONS];
    struct {
        int (*platforms)(uint32_t, void **, uint32_t *);
        void *describe_platform;
        int (*devices)(void *, uint64_t, uint32_t, void **, uint32_t *);
        int (*describe)(void *, uint32_t, size_t, void *, size_t *);
    };
} real, layer;

static int number_of(void *device) {
    void *platform, *devices[8];
    uint32_t count = 0;
    real.platforms(1, &platform, NULL);
    real.devices(platform, ~0u, 8, devices, &count);
    while (count && devices[--count] != device) {}
    return count;
}

static int answer(const void *value, size_t size, size_t room, void *out, size_t *written) {
    if (out && room < size) return INVALID_VALUE;
    if (out) memcpy(out, value, size);
    if (written) *written = size;
    return 0;
}

static int describe(void *device, uint32_t question, size_t room, void *out, size_t *written) {
    int number = number_of(device);
    char text[8192] = "";
    switch (question) {
    case TYPE: return answer(&(uint64_t){GPU}, 8, room, out, written);
    case VENDOR_ID: return answer(&(uint32_t){number ? 0x8086 : 0x1002}, 4, room, out, written);
    case UUID: return number ? answer((char[16]){number, 0xA7}, 16, room, out, written) : INVALID_VALUE;
    case LUID: return number ? answer((char[8]){number}, 8, room, out, written) : INVALID_VALUE;
    case IP_VERSION: return number ? answer(&(uint32_t){12 << 22}, 4, room, out, written) : INVALID_VALUE;
    case NAME: strcpy(text, number ? "Intel(R) Stub Graphics" : "gfx1100"); break;
    case BOARD_NAME:
        if (number) return INVALID_VALUE;
        strcpy(text, "AMD Radeon Stub");
        break;
    case EXTENSIONS:
        real.describe(device, question, sizeof text / 2, text, NULL);
        strcat(text, number ? " cl_khr_device_uuid" : " cl_amd_device_attribute_query");
        break;
    default: return real.describe(device, question, room, out, written);
    }
    return answer(text, strlen(text) + 1, room, out, written);
}

int clGetLayerInfo(uint32_t question, size_t room, void *out, size_t *written) {
    return question == LAYER_API_VERSION ? answer(&(uint32_t){100}, 4, room, out, written) : INVALID_VALUE;
}

int clInitLayer(uint32_t count, const void *below, uint32_t *own_count, const void **own) {
    memcpy(&real, below, count * sizeof(void *));
    layer = real;
    layer.describe = describe;
    *own_count = count, *own = &layer;
    return 0;
}
