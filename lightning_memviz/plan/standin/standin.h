/* A stand-in for CUDA's libraries, preloaded under a CUDA build of torch. docs/code.md describes it.
 *
 * torch's own CUDA code runs for real: the caching allocator, autograd's device threads, streams and workspaces.
 * Kernels do nothing. It needs none of CUDA's headers, and one build serves CUDA 12 and CUDA 13.
 */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define MAX_DEVICES 16 /* the most that torch is built for */
#define L2_BYTES (50 << 20)
#define INTERNAL __attribute__((visibility("hidden")))

enum { OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, NOT_SUPPORTED = 801 };

enum device_attribute {
    THREADS_A_BLOCK = 1, GRID_WIDTH = 5, SHARED_A_BLOCK = 8, WARP_SIZE = 10, REGISTERS_A_BLOCK = 12,
    MULTIPROCESSORS = 16, THREADS_A_MULTIPROCESSOR = 39, MAJOR = 75, MINOR = 76, SHARED_A_MULTIPROCESSOR = 81,
    SHARED_A_BLOCK_ON_REQUEST = 97,
};

/* Callers pass more arguments than these functions name. Linux's calling conventions allow that. */
#define SUCCEEDS(name) int name() { return 0; }
#define MAKES_HANDLE(name) int name(void **handle) { *handle = calloc(1, 64); return 0; }
#define FREES_HANDLE(name) int name(void *handle) { free(handle); return 0; }

/* From the environment variables STANDIN_<NAME>, with an H100's figures as the defaults. */
struct settings {
    const char *name;
    const char *heartbeat; /* a file that is touched once a second while kernels are launched, or null */
    int devices, capability, multiprocessors;
    size_t bytes;
    size_t neighbour_bytes; /* that another process holds on each device */
    int is_in_a_container;  /* NVML then knows each process by another id */
    int is_plan;   /* device memory is never written, and only a process that has claimed the device may use it */
    int has_no_limit; /* every allocation is granted, though the capacity is reported as usual */
    int stretches; /* an allocation that fails even after torch has emptied its cache is granted all the same */
};
INTERNAL extern struct settings settings;
INTERNAL extern __thread int current_device;
INTERNAL extern int has_context[MAX_DEVICES];

INTERNAL void read_settings(void);
INTERNAL int fail(int error);
INTERNAL void *reserve_addresses(size_t size, int is_writable);
INTERNAL int take_memory(int device, size_t size);
INTERNAL size_t held_by_this_process(int device);
INTERNAL void give_back_memory(int device, size_t size);
INTERNAL void copy_if_small(void *to, const void *from, size_t size);
INTERNAL int launch_kernel(void);
INTERNAL int attribute_of_device(int which);
