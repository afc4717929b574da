// A Vulkan driver that passes every call on to REAL_DRIVER, but fails the one that FAILING_CALL names at that moment.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OUT_OF_DEVICE_MEMORY = -2, DEVICE_LOST = -4 };
typedef void *(*Finder)(void *, const char *);
static Finder find_in_device;
static int (*real_wait)(void *, void *, uint64_t), (*real_allocate)(void *, void *, void *, void *);

static void *real(const char *name) { return dlsym(dlopen(REAL_DRIVER, RTLD_NOW), name); }

static int fails(const char *name) { return getenv("FAILING_CALL") && !strcmp(getenv("FAILING_CALL"), name); }

static int wait_for(void *device, void *what, uint64_t timeout) {
  return fails("vkWaitSemaphores") ? DEVICE_LOST : real_wait(device, what, timeout);
}

static int allocate(void *device, void *what, void *allocator, void *memory) {
  return fails("vkAllocateMemory") ? OUT_OF_DEVICE_MEMORY : real_allocate(device, what, allocator, memory);
}

static void *device_function(void *device, const char *name) {
  void *function = find_in_device(device, name);
  if (function && !strcmp(name, "vkWaitSemaphores")) return real_wait = function, wait_for;
  if (function && !strcmp(name, "vkAllocateMemory")) return real_allocate = function, allocate;
  return function;
}

void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
  void *function = ((Finder)real("vk_icdGetInstanceProcAddr"))(instance, name);
  if (function && !strcmp(name, "vkGetDeviceProcAddr")) return find_in_device = function, device_function;
  return function;
}

int vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
  return ((int (*)(uint32_t *))real("vk_icdNegotiateLoaderICDInterfaceVersion"))(version);
}

void *vk_icdGetPhysicalDeviceProcAddr(void *instance, const char *name) {
  return ((Finder)real("vk_icdGetPhysicalDeviceProcAddr"))(instance, name);
}
