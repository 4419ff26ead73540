/* The runtime's memory: address space of the host's, counted against the device's capacity. */
#include "standin.h"
#include <time.h>
#include <utime.h>

#include <pthread.h>
#include <sys/mman.h>

#define MAX_SEGMENTS 65536
#define MAX_COPY MIB /* larger copies are skipped, so that device memory takes no pages of the host's */
#define PINNED MAX_DEVICES /* pinned host memory is listed as one more device's */

static struct segment { char *start; size_t size; int device; } segments[MAX_SEGMENTS];
static int segment_count;
static size_t used[MAX_DEVICES], most_used[MAX_DEVICES];
static size_t allowance = 512 * MIB; /* for what is not torch's, such as the context */
static int is_claimed;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* After a refusal torch empties its cache and asks again at once, before it launches any kernel. */
static __thread int was_refused;
static __thread int has_a_fallback; /* the caller goes on without what it is refused, so nothing is stretched for it */

void standin_claim(void) { is_claimed = 1, read_settings(); }
void standin_set_devices(int count) { settings.devices = count < MAX_DEVICES ? count : MAX_DEVICES; }
void standin_set_allowance(size_t size) { allowance = size; }
void standin_set_fallback(int is_there) { has_a_fallback = is_there, was_refused = 0; }
size_t standin_most_used(int device) { return most_used[device]; }
void standin_forget_most_used(int device) { most_used[device] = used[device]; }

static size_t launches;
size_t standin_launches(void) { return launches; }
int launch_kernel(void) {
    static time_t last;
    if (settings.heartbeat && last != time(NULL)) time(&last), utime(settings.heartbeat, NULL);
    __atomic_add_fetch(&launches, 1, __ATOMIC_RELAXED);
    return was_refused = 0;
}

/* torch chooses between equal blocks by their address. So addresses fall in the same order in every run. */
void *reserve_addresses(size_t size, int is_writable) {
    static uintptr_t lowest = (uintptr_t)1 << 46;
    uintptr_t wanted = __atomic_sub_fetch(&lowest, (size / (2 * MIB) + 2) * 2 * MIB, __ATOMIC_SEQ_CST);
    int access = PROT_READ | (is_writable ? PROT_WRITE : 0);
    void *start = mmap((void *)wanted, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}
int take_memory(int device, size_t size) {
    if (settings.is_plan && !is_claimed) { /* nothing would stop it, or keep it from saving its weights */
        fputs("This process uses the GPU, but a plan cannot follow it. It must be a Python with lightning-memviz.\n", stderr);
        _exit(2);
    }
    pthread_mutex_lock(&lock);
    has_context[device] = 1;
    size_t wanted = used[device] + size;
    int fits = settings.neighbour_bytes + allowance + wanted <= settings.bytes;
    if (settings.stretches) fits |= (was_refused && !has_a_fallback) || wanted <= most_used[device];
    fits |= settings.has_no_limit;
    if (fits) used[device] = wanted;
    else was_refused = 1;
    if (used[device] > most_used[device]) most_used[device] = used[device];
    pthread_mutex_unlock(&lock);
    return fits;
}
size_t held_by_this_process(int device) { return allowance + used[device]; }
void give_back_memory(int device, size_t size) {
    pthread_mutex_lock(&lock);
    used[device] -= size;
    pthread_mutex_unlock(&lock);
}

static int add_segment(void **start, size_t size, int device) {
    pthread_mutex_lock(&lock);
    *start = segment_count < MAX_SEGMENTS ? reserve_addresses(size, device == PINNED || !settings.is_plan) : NULL;
    if (*start) segments[segment_count++] = (struct segment){*start, size, device};
    pthread_mutex_unlock(&lock);
    return *start ? 0 : fail(OUT_OF_MEMORY);
}
static int device_at(const char *address) { /* -1 for ordinary host memory */
    int device = -1;
    pthread_mutex_lock(&lock);
    for (int i = 0; i < segment_count && device < 0; i++)
        if (segments[i].start <= address && address < segments[i].start + segments[i].size) device = segments[i].device;
    pthread_mutex_unlock(&lock);
    return device;
}

int cudaMalloc(void **start, size_t size) {
    if (!take_memory(current_device, size)) return fail(OUT_OF_MEMORY);
    was_refused = 0;
    int error = add_segment(start, size, current_device);
    if (error) give_back_memory(current_device, size);
    return error;
}
int cudaFree(void *start) {
    has_context[current_device] = 1;
    pthread_mutex_lock(&lock);
    for (int i = 0; i < segment_count; i++) {
        if (segments[i].start != start) continue;
        munmap(start, segments[i].size);
        if (segments[i].device != PINNED) used[segments[i].device] -= segments[i].size;
        segments[i] = segments[--segment_count];
        break;
    }
    pthread_mutex_unlock(&lock);
    return 0;
}
int cudaMemGetInfo(size_t *free_bytes, size_t *total) {
    size_t taken = held_by_this_process(current_device) + settings.neighbour_bytes;
    has_context[current_device] = 1;
    *total = settings.bytes;
    *free_bytes = taken < settings.bytes ? settings.bytes - taken : 0;
    return 0;
}
/* The driver moves managed memory to the host whenever the device is full, so it is not counted there. */
static size_t managed;
size_t standin_managed_bytes(void) { return managed; }
int cudaMallocManaged(void **start, size_t size) { return managed += size, add_segment(start, size, PINNED); }
SUCCEEDS(cudaMemPrefetchAsync) SUCCEEDS(cudaMemPrefetchAsync_v2) SUCCEEDS(cudaMemAdvise) SUCCEEDS(cudaMemAdvise_v2)
int cudaHostAlloc(void **start, size_t size) { return add_segment(start, size, PINNED); }
int cudaMallocHost(void **start, size_t size) { return add_segment(start, size, PINNED); }
int cudaFreeHost(void *start) { return cudaFree(start); }
SUCCEEDS(cudaHostRegister) SUCCEEDS(cudaHostUnregister) SUCCEEDS(cudaMemcpyPeerAsync)

struct pointer_attributes { enum { UNREGISTERED, ON_HOST, ON_DEVICE } type; int device; void *on_device, *on_host; };
int cudaPointerGetAttributes(struct pointer_attributes *found, const char *address) {
    int device = device_at(address);
    *found = (struct pointer_attributes){.type = device < 0 ? UNREGISTERED : device == PINNED ? ON_HOST : ON_DEVICE};
    if (found->type == ON_DEVICE) found->device = device;
    return 0;
}

enum { HOST_TO_HOST = 0, DEVICE_TO_HOST = 2 };
void copy_if_small(void *to, const void *from, size_t size) { if (size <= MAX_COPY) memmove(to, from, size); }
static size_t copies_back;
size_t standin_copies_back(void) { return copies_back; }
int cudaMemcpy(void *to, const void *from, size_t size, int kind) {
    copies_back += kind == DEVICE_TO_HOST;
    if (!settings.is_plan || kind == HOST_TO_HOST || kind == DEVICE_TO_HOST) copy_if_small(to, from, size);
    return 0;
}
int cudaMemset(void *to, int byte, size_t size) {
    if (!settings.is_plan && size <= MAX_COPY) memset(to, byte, size);
    return 0;
}
int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind) { return cudaMemcpy(to, from, size, kind); }
int cudaMemsetAsync(void *to, int byte, size_t size) { return cudaMemset(to, byte, size); }
