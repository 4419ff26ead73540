/* The runtime's devices. A context starts with the first call that needs one. */
#include "standin.h"

struct settings settings;
__thread int current_device;
int has_context[MAX_DEVICES];
static __thread int last_error;

static size_t number(const char *name, size_t fallback) {
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 10) : fallback;
}
__attribute__((constructor)) void read_settings(void) {
    const char *name = getenv("STANDIN_NAME"), *heartbeat = getenv("STANDIN_HEARTBEAT");
    size_t devices = number("STANDIN_DEVICES", 1);
    settings = (struct settings){
        .name = name ? strdup(name) : "Stand-in for an H100",
        .heartbeat = heartbeat ? strdup(heartbeat) : NULL,
        .devices = devices < MAX_DEVICES ? devices : MAX_DEVICES,
        .capability = number("STANDIN_CAPABILITY", 90),
        .multiprocessors = number("STANDIN_MULTIPROCESSORS", 132),
        .bytes = number("STANDIN_BYTES", 81559 * MIB),
        .neighbour_bytes = number("STANDIN_NEIGHBOUR_BYTES", 0),
        .is_in_a_container = number("STANDIN_IS_IN_A_CONTAINER", 0),
        .is_plan = number("STANDIN_IS_PLAN", 0),
        .has_no_limit = number("STANDIN_HAS_NO_LIMIT", 0),
        .stretches = number("STANDIN_STRETCHES", 0),
    };
}

int standin_has_context(int device) { return has_context[device]; }
int fail(int error) { return last_error = error; }

int cudaGetDeviceCount(int *count) { *count = settings.devices; return 0; }
int cudaGetDevice(int *device) { *device = current_device; return 0; }
int cudaSetDevice(int device) {
    if (device < 0 || device >= settings.devices) return fail(INVALID_DEVICE);
    has_context[current_device = device] = 1;
    return 0;
}
int cudaGetLastError(void) { int error = last_error; last_error = 0; return error; }
int cudaPeekAtLastError(void) { return last_error; }
int cudaDriverGetVersion(int *version) { *version = 13000; return 0; }
int cudaDeviceCanAccessPeer(int *can) { *can = 0; return 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -5; return 0; }
int cudaDeviceGetPCIBusId(char *id, int length, int device) { snprintf(id, length, "0000:%02x:00.0", device); return 0; }

static int shared_memory_kib(void) {
    switch (settings.capability) {
    case 70: return 96;
    case 75: return 64;
    case 80: return 164;
    case 90: case 100: return 228;
    default: return 100;
    }
}
int attribute_of_device(int which) {
    int capability = settings.capability;
    switch (which) {
    case THREADS_A_BLOCK: return 1024;
    case GRID_WIDTH: return INT32_MAX;
    case SHARED_A_BLOCK: return 48 * 1024;
    case WARP_SIZE: return 32;
    case REGISTERS_A_BLOCK: return 65536;
    case MULTIPROCESSORS: return settings.multiprocessors;
    case THREADS_A_MULTIPROCESSOR: return capability == 75 ? 1024 : capability % 10 || capability > 100 ? 1536 : 2048;
    case MAJOR: return capability / 10;
    case MINOR: return capability % 10;
    case SHARED_A_MULTIPROCESSOR: return shared_memory_kib() * 1024;
    case SHARED_A_BLOCK_ON_REQUEST: return (shared_memory_kib() - (capability >= 80)) * 1024;
    default: return 0;
    }
}
int cudaDeviceGetAttribute(int *value, int which) { *value = attribute_of_device(which); return 0; }

/* cudaDeviceProp begins alike in CUDA 12 and 13. The later fields are at other offsets in each. */
struct first_properties {
    char name[256], uuid[16], luid[16];
    size_t total_memory, shared_a_block;
    int registers_a_block, warp_size;
    size_t pitch;
    int threads_a_block, block_limits[3], grid_limits[3];
    size_t constant_memory;
    int major, minor;
};
struct layout {
    int size, multiprocessors, bus, l2_cache, threads_a_multiprocessor, shared_a_multiprocessor,
        registers_a_multiprocessor, shared_a_block_on_request, blocks_a_multiprocessor;
};

static int describe(char *properties, int device, struct layout at) {
    struct first_properties first = {
        .total_memory = settings.bytes, .shared_a_block = attribute_of_device(SHARED_A_BLOCK),
        .registers_a_block = 65536, .warp_size = 32, .threads_a_block = 1024, .block_limits = {1024, 1024, 64},
        .grid_limits = {INT32_MAX, 65535, 65535}, .major = attribute_of_device(MAJOR), .minor = attribute_of_device(MINOR),
    };
    snprintf(first.name, sizeof first.name, "%s", settings.name);
    first.uuid[15] = device;
    memset(properties, 0, at.size);
    memcpy(properties, &first, sizeof first);
    *(int *)(properties + at.multiprocessors) = settings.multiprocessors;
    *(int *)(properties + at.bus) = device;
    *(int *)(properties + at.l2_cache) = L2_BYTES;
    *(int *)(properties + at.threads_a_multiprocessor) = attribute_of_device(THREADS_A_MULTIPROCESSOR);
    *(size_t *)(properties + at.shared_a_multiprocessor) = attribute_of_device(SHARED_A_MULTIPROCESSOR);
    *(int *)(properties + at.registers_a_multiprocessor) = 65536;
    *(size_t *)(properties + at.shared_a_block_on_request) = attribute_of_device(SHARED_A_BLOCK_ON_REQUEST);
    *(int *)(properties + at.blocks_a_multiprocessor) = 32;
    return 0;
}
int cudaGetDeviceProperties_v2(char *properties, int device) { /* CUDA 12's name */
    return describe(properties, device, (struct layout){1032, 388, 584, 616, 624, 640, 648, 696, 712});
}
int cudaGetDeviceProperties(char *properties, int device) { /* CUDA 13's */
    return describe(properties, device, (struct layout){1008, 384, 568, 596, 604, 624, 632, 672, 688});
}
