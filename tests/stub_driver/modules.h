/* Loads ELF images, and finds their kernels. */
#pragma once
#include "driver.h"

static const Elf64_Shdr *section(const Elf64_Ehdr *image, int index) {
    return (const Elf64_Shdr *)((const char *)image + image->e_shoff) + index;
}

static const char *content(const Elf64_Ehdr *image, int index) {
    return (const char *)image + section(image, index)->sh_offset;
}

static size_t image_size(const Elf64_Ehdr *image) {
    size_t sections = image->e_shoff + image->e_shnum * sizeof(Elf64_Shdr);
    size_t segments = image->e_phoff + image->e_phnum * sizeof(Elf64_Phdr);
    return sections > segments ? sections : segments;
}

static int has_function(const Elf64_Ehdr *image, const char *name) {
    for (int n = 0; n < image->e_shnum; n++) {
        if (section(image, n)->sh_type != SHT_SYMTAB) continue;
        const Elf64_Sym *symbol = (const Elf64_Sym *)content(image, n);
        for (size_t left = section(image, n)->sh_size / sizeof *symbol; left--; symbol++)
            if (ELF64_ST_TYPE(symbol->st_info) == STT_FUNC &&
                !strcmp(content(image, section(image, n)->sh_link) + symbol->st_name, name))
                return 1;
    }
    return 0;
}

/* Of the library that does on the host what this image would do on a device. Without one, the kernel does nothing. */
const char *stub_twin_path(const Elf64_Ehdr *image) {
    uint64_t hash = 0;
    for (size_t n = 0; n < image_size(image); n++) hash = hash * 1000003 + ((const uint8_t *)image)[n];
    char name[64];
    sprintf(name, "twin-%016lx.so", hash);
    return beside_library(name);
}

/* Each image is taken to hold one kernel, so a function's handle is its module's plus one byte. */
static int load_module(void *handle, const void *image) {
    WORKING;
    if (has_fault("image") || memcmp(image, ELFMAG, SELFMAG)) return INVALID_IMAGE;
    Signature signature = {.most_threads = 1024};
    TRY(read_image(image, gpus[current_device()].architecture, &signature));
    Object *module = *(Object **)handle = make(MODULE, NULL);
    module->signature = memcpy(malloc(sizeof signature), &signature, sizeof signature);
    module->size = image_size(image);
    module->bytes = memcpy(malloc(module->size), image, module->size);
    return OK;
}

static int get_function(void *function, void *handle, const char *name) {
    WORKING;
    LIVE(handle, MODULE);
    Object *module = handle;
    if (!has_function((Elf64_Ehdr *)module->bytes, name)) return NOT_FOUND;
    void *twin = dlopen(stub_twin_path((Elf64_Ehdr *)module->bytes), RTLD_NOW);
    module->twin = twin ? dlsym(twin, "launch") : NULL;
    *(char **)function = (char *)module + 1;
    return OK;
}

static int function_attribute(int *value, int is_threads, int is_local_bytes, void *function) {
    WORKING;
    Object *module = (Object *)((char *)function - 1);
    LIVE(module, MODULE);
    RULE(is_threads || is_local_bytes, INVALID_VALUE, "the stub lacks this attribute");
    *value = is_threads ? module->signature->most_threads : module->signature->local_bytes;
    return OK;
}
