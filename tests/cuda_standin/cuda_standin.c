/* A stand-in for the CUDA runtime, driver, cuBLAS, NCCL and NVML, preloaded under a CUDA build of torch.
 *
 * torch's own CUDA code runs for real: the caching allocator, autograd's device threads, streams, workspaces,
 * ProcessGroupNCCL. Kernels do nothing, so tensors hold no meaningful values. See README.md.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <driver_types.h>

#define MIB ((size_t)1 << 20)
#define CONTEXT_BYTES (512 * MIB) /* a made-up size for what the driver itself takes */
#define MAX_DEVICES 64
#define MAX_SEGMENTS 65536
#define MAX_COPY (1 * MIB) /* larger copies are skipped, so that device memory takes no host pages */
#define SUCCEEDS(name) int name() { return 0; }

static size_t setting(const char *name, size_t fallback) {
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 10) : fallback;
}
static int device_count(void) { return (int)setting("STANDIN_DEVICES", 1); }
static size_t capacity(void) { return setting("STANDIN_MIB", 81559) * MIB; }

/* ---- Devices. A context starts with the first call that needs one. */

static __thread int current;
static __thread int last_error;
static int has_context[MAX_DEVICES];
static size_t used[MAX_DEVICES];

int standin_has_context(int device) { return has_context[device]; }
static int fail(int error) { return last_error = error; }

int cudaGetDeviceCount(int *count) { *count = device_count(); return 0; }
int cudaGetDevice(int *device) { *device = current; return 0; }
int cudaSetDevice(int device) {
    if (device < 0 || device >= device_count()) return fail(cudaErrorInvalidDevice);
    has_context[current = device] = 1;
    return 0;
}
int cudaGetLastError(void) { int error = last_error; last_error = 0; return error; }
int cudaPeekAtLastError(void) { return last_error; }
int cudaDriverGetVersion(int *version) { *version = 13000; return 0; }
int cudaDeviceCanAccessPeer(int *can) { *can = 0; return 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -5; return 0; }

int cudaGetDeviceProperties(struct cudaDeviceProp *p, int device) { /* an H100's */
    *p = (struct cudaDeviceProp){
        .name = "Stand-in for an H100", .totalGlobalMem = capacity(), .major = 9, .minor = 0, .warpSize = 32,
        .multiProcessorCount = 132, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32, .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
        .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 232448, .sharedMemPerMultiprocessor = 233472,
        .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .l2CacheSize = 50 * MIB, .pciBusID = device,
    };
    return 0;
}
int cudaGetDeviceProperties_v2(struct cudaDeviceProp *p, int device) { return cudaGetDeviceProperties(p, device); }
int cudaDeviceGetPCIBusId(char *id, int length, int device) { snprintf(id, length, "0000:%02x:00.0", device); return 0; }
int cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which) {
    switch (which) {
    case cudaDevAttrMultiProcessorCount: *value = 132; break;
    case cudaDevAttrComputeCapabilityMajor: *value = 9; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = 1024; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = 2048; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    case cudaDevAttrMaxGridDimX: *value = 2147483647; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = 49152; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = 232448; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = 233472; break;
    default: *value = 0;
    }
    return 0;
}

/* ---- Memory: address space of the host's, counted against the device's capacity. */

static struct segment { char *start; size_t size; int device; } segments[MAX_SEGMENTS];
static int segment_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void *reserve(size_t size) { /* aligned to 2 MiB, as the driver's are */
    char *raw = mmap(NULL, size + 2 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return raw == MAP_FAILED ? NULL : raw + (-(uintptr_t)raw & (2 * MIB - 1));
}
static int take(int device, size_t size) {
    has_context[device] = 1;
    if (CONTEXT_BYTES + used[device] + size > capacity()) return 0;
    __atomic_add_fetch(&used[device], size, __ATOMIC_SEQ_CST);
    return 1;
}
int cudaMalloc(void **start, size_t size) {
    pthread_mutex_lock(&lock);
    int fits = segment_count < MAX_SEGMENTS && take(current, size);
    if (fits) segments[segment_count++] = (struct segment){*start = reserve(size), size, current};
    pthread_mutex_unlock(&lock);
    return fits ? 0 : fail(cudaErrorMemoryAllocation);
}
int cudaFree(void *start) {
    has_context[current] = 1;
    pthread_mutex_lock(&lock);
    for (int i = 0; i < segment_count; i++) {
        if (segments[i].start != start) continue;
        munmap(start, segments[i].size);
        __atomic_sub_fetch(&used[segments[i].device], segments[i].size, __ATOMIC_SEQ_CST);
        segments[i] = segments[--segment_count];
        break;
    }
    pthread_mutex_unlock(&lock);
    return 0;
}
int cudaMemGetInfo(size_t *free_bytes, size_t *total) {
    has_context[current] = 1;
    *total = capacity();
    *free_bytes = capacity() - CONTEXT_BYTES - used[current];
    return 0;
}

#define PINNED (MAX_DEVICES - 1) /* pinned host memory counts as one more device's */
int cudaHostAlloc(void **start, size_t size) {
    pthread_mutex_lock(&lock);
    int fits = segment_count < MAX_SEGMENTS;
    if (fits) segments[segment_count++] = (struct segment){*start = reserve(size), size, PINNED};
    pthread_mutex_unlock(&lock);
    return fits ? 0 : fail(cudaErrorMemoryAllocation);
}
int cudaFreeHost(void *start) { return cudaFree(start); }
int cudaPointerGetAttributes(struct cudaPointerAttributes *found, const char *address) {
    *found = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    pthread_mutex_lock(&lock);
    for (int i = 0; i < segment_count; i++)
        if (segments[i].start <= address && address < segments[i].start + segments[i].size)
            *found = (struct cudaPointerAttributes){.type = cudaMemoryTypeDevice, .device = segments[i].device};
    pthread_mutex_unlock(&lock);
    if (found->device == PINNED) *found = (struct cudaPointerAttributes){.type = cudaMemoryTypeHost};
    return 0;
}
int cudaMemcpy(void *to, const void *from, size_t size) { if (size <= MAX_COPY) memmove(to, from, size); return 0; }
int cudaMemcpyAsync(void *to, const void *from, size_t size) { return cudaMemcpy(to, from, size); }
int cudaMemset(void *to, int byte, size_t size) { if (size <= MAX_COPY) memset(to, byte, size); return 0; }
int cudaMemsetAsync(void *to, int byte, size_t size) { return cudaMemset(to, byte, size); }
SUCCEEDS(cudaMemcpyPeerAsync) SUCCEEDS(cudaHostRegister) SUCCEEDS(cudaHostUnregister)

/* ---- Streams, events and kernels. All work is finished as soon as it is queued. */

static int new_handle(void **handle) { *handle = calloc(1, 64); return 0; }
#define MAKES_HANDLE(name) int name(void **handle) { return new_handle(handle); }
#define FREES_HANDLE(name) int name(void *handle) { free(handle); return 0; }

MAKES_HANDLE(cudaStreamCreate) MAKES_HANDLE(cudaStreamCreateWithFlags) MAKES_HANDLE(cudaStreamCreateWithPriority)
MAKES_HANDLE(cudaEventCreate) MAKES_HANDLE(cudaEventCreateWithFlags) FREES_HANDLE(cudaEventDestroy)
SUCCEEDS(cudaStreamDestroy) SUCCEEDS(cudaStreamQuery) SUCCEEDS(cudaStreamWaitEvent) SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventRecord) SUCCEEDS(cudaEventRecordWithFlags) SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(cudaLaunchKernel) SUCCEEDS(cudaLaunchKernelExC) SUCCEEDS(__cudaLaunchKernel) SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaPushCallConfiguration) SUCCEEDS(__cudaPopCallConfiguration) SUCCEEDS(cudaFuncSetAttribute)

static long waits;
long standin_synchronizations(void) { return waits; }
static int count_wait(void) { __atomic_add_fetch(&waits, 1, __ATOMIC_SEQ_CST); return 0; }
int cudaDeviceSynchronize(void) { return count_wait(); }
int cudaStreamSynchronize(void) { return count_wait(); }
int cudaEventSynchronize(void) { return count_wait(); }

int cudaEventElapsedTime(float *ms) { *ms = 10; return 0; } /* autotuners divide by it */
int cudaStreamGetPriority(void *stream, int *priority) { *priority = 0; return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = 0; return 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { *status = 0; return 0; }
int cudaStreamGetCaptureInfo_v2(void *stream, int *status) { *status = 0; return 0; }
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) { function(data); return 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 2; return 0; }
int cudaFuncGetAttributes(struct cudaFuncAttributes *found) {
    *found = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90, .numRegs = 32};
    return 0;
}

/* ---- The driver. torch finds most of these by name. */

static int not_supported(void) { return 801; }
int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags, int *status) {
    void *found = dlsym(RTLD_DEFAULT, name);
    *function = found ? found : (void *)not_supported;
    if (status) *status = 0;
    return 0;
}
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0; *active = has_context[device]; return 0; }
int cuCtxGetCurrent(void **context) { *context = &has_context[current]; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int *value, int which) { return cudaDeviceGetAttribute(value, which); }
int cuGetErrorString(int error, const char **text) { *text = "not supported by the stand-in"; return 0; }

/* Kernels compiled at run time: Triton's, and torch's own. */
MAKES_HANDLE(cuModuleLoad) MAKES_HANDLE(cuModuleLoadData) MAKES_HANDLE(cuModuleGetFunction) FREES_HANDLE(cuModuleUnload)
SUCCEEDS(cuLaunchKernel) SUCCEEDS(cuLaunchKernelEx) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetLimit) SUCCEEDS(cuDevicePrimaryCtxRetain)
int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuGetExportTable(void) { return not_supported(); }
int cuCtxGetDevice(int *device) { return cudaGetDevice(device); }
int cuFuncGetAttribute(int *value, int which) { *value = which == 0 ? 1024 : which == 4 ? 32 : 0; return 0; } /* threads, registers */
int cuPointerGetAttribute(void **value, int which, void *address) { *value = address; return 0; }

/* expandable_segments */
int cuMemGetAllocationGranularity(size_t *size) { *size = 2 * MIB; return 0; }
int cuMemAddressReserve(void **start, size_t size) { return (*start = reserve(size)) ? 0 : 2; }
int cuMemAddressFree(void *start, size_t size) { return munmap(start, size); }
int cuMemCreate(struct segment **handle, size_t size) {
    if (!take(current, size)) return 2;
    *(*handle = malloc(sizeof **handle)) = (struct segment){NULL, size, current};
    return 0;
}
int cuMemRelease(struct segment *handle) {
    __atomic_sub_fetch(&used[handle->device], handle->size, __ATOMIC_SEQ_CST);
    free(handle);
    return 0;
}
int cuMemExportToShareableHandle(void) { return not_supported(); }
int cuMemImportFromShareableHandle(void) { return not_supported(); }
SUCCEEDS(cuMemMap) SUCCEEDS(cuMemUnmap) SUCCEEDS(cuMemSetAccess) SUCCEEDS(cuInit)

/* ---- NVML: for the device count, and the out-of-memory message. */

int nvmlDeviceGetCount_v2(int *count) { return cudaGetDeviceCount(count); }
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count) { *count = 0; return 0; }
SUCCEEDS(nvmlInit) SUCCEEDS(nvmlInit_v2) SUCCEEDS(nvmlDeviceGetHandleByPciBusId_v2)
SUCCEEDS(nvmlDeviceGetNvLinkRemoteDeviceType) SUCCEEDS(nvmlDeviceGetNvLinkRemotePciInfo_v2)
SUCCEEDS(nvmlSystemGetCudaDriverVersion_v2) SUCCEEDS(nvmlDeviceGetGpuFabricInfoV)

/* ---- cuBLAS. Its workspaces are torch's own allocations. */

MAKES_HANDLE(cublasCreate_v2) FREES_HANDLE(cublasDestroy_v2)
MAKES_HANDLE(cublasLtMatmulDescCreate) FREES_HANDLE(cublasLtMatmulDescDestroy)
MAKES_HANDLE(cublasLtMatmulPreferenceCreate) FREES_HANDLE(cublasLtMatmulPreferenceDestroy)
MAKES_HANDLE(cublasLtMatrixLayoutCreate) FREES_HANDLE(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasSetStream_v2) SUCCEEDS(cublasSetWorkspace_v2) SUCCEEDS(cublasSetMathMode) SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSgemm_v2) SUCCEEDS(cublasDgemm_v2) SUCCEEDS(cublasSgemmEx) SUCCEEDS(cublasGemmEx) SUCCEEDS(cublasDotEx)
SUCCEEDS(cublasSgemmStridedBatched) SUCCEEDS(cublasDgemmStridedBatched) SUCCEEDS(cublasGemmStridedBatchedEx)
SUCCEEDS(cublasSgemv_v2) SUCCEEDS(cublasDgemv_v2) SUCCEEDS(cublasSdot_v2) SUCCEEDS(cublasDdot_v2) SUCCEEDS(cublasLtMatmul)
SUCCEEDS(cublasLtMatmulDescSetAttribute) SUCCEEDS(cublasLtMatmulPreferenceSetAttribute) SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
int cublasGetMathMode(void *handle, int *mode) { *mode = 0; return 0; }
int cublasGetPointerMode_v2(void *handle, int *mode) { *mode = 0; return 0; }
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *op, void *a, void *b, void *c, void *d, void *preference,
                                   int asked, void *results, int *count) { *count = 1; return 0; }

/* ---- NCCL. Small broadcasts and gathers really travel, through files: torch's set-up depends on them.
 * Reductions give each rank its own input back. */

#define MAX_MESSAGE 65536
#define WAIT_MS 60000
#define REMOTE_ERROR 6

typedef struct { char text[128]; } unique_id;
struct comm { char name[256]; int rank, ranks; long round; };

static size_t bytes_of(size_t count, int type) {
    static const size_t width[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return count * width[type];
}
static void message_path(char *path, const struct comm *comm, int rank) {
    sprintf(path, "%.512s/%s.%ld.%d", getenv("STANDIN_MAILBOX"), comm->name, comm->round, rank);
}
static void post(const struct comm *comm, const void *data, size_t size) {
    char path[1024], draft[1032];
    message_path(path, comm, comm->rank);
    sprintf(draft, "%s.draft", path);
    FILE *file = fopen(draft, "w");
    fwrite(data, 1, size, file);
    fclose(file);
    rename(draft, path);
}
static int collect(const struct comm *comm, int rank, void *data, size_t size) {
    char path[1024];
    message_path(path, comm, rank);
    for (int waited = 0; waited < WAIT_MS; waited++, usleep(1000)) {
        FILE *file = fopen(path, "r");
        if (!file) continue;
        size_t got = fread(data, 1, size, file);
        fclose(file);
        return got == size ? 0 : REMOTE_ERROR;
    }
    return REMOTE_ERROR;
}

int ncclGetUniqueId(unique_id *id) {
    static int made;
    *id = (unique_id){0};
    sprintf(id->text, "%d-%d", getpid(), made++);
    return 0;
}
int ncclCommInitRank(struct comm **made, int ranks, unique_id id, int rank) {
    *(*made = malloc(sizeof **made)) = (struct comm){.rank = rank, .ranks = ranks};
    strcpy((*made)->name, id.text);
    return 0;
}
int ncclCommInitRankConfig(struct comm **made, int ranks, unique_id id, int rank) { return ncclCommInitRank(made, ranks, id, rank); }

int ncclBroadcast(const void *from, void *to, size_t count, int type, int root, struct comm *comm) {
    size_t size = bytes_of(count, type);
    comm->round++;
    if (size > MAX_MESSAGE) return 0;
    if (comm->rank == root) post(comm, from, size);
    return collect(comm, root, to, size);
}
int ncclBcast(void *data, size_t count, int type, int root, struct comm *comm) { return ncclBroadcast(data, data, count, type, root, comm); }
int ncclAllGather(const void *from, char *to, size_t count, int type, struct comm *comm) {
    size_t size = bytes_of(count, type);
    comm->round++;
    if (size > MAX_MESSAGE) return 0;
    post(comm, from, size);
    for (int rank = 0; rank < comm->ranks; rank++)
        if (collect(comm, rank, to + rank * size, size)) return REMOTE_ERROR;
    return 0;
}
int ncclAllReduce(const void *from, void *to, size_t count, int type) { return cudaMemcpy(to, from, bytes_of(count, type)); }

int ncclCommSplit(struct comm *parent, int color, int key, struct comm **made) {
    int mine[2] = {color, key}, all[parent->ranks][2];
    if (ncclAllGather(mine, (char *)all, sizeof mine, 0, parent)) return REMOTE_ERROR;
    *made = color < 0 ? NULL : calloc(1, sizeof **made);
    if (!*made) return 0;
    sprintf((*made)->name, "%.200s-%ld-%d", parent->name, parent->round, color);
    for (int rank = 0; rank < parent->ranks; rank++) {
        if (all[rank][0] != color) continue;
        (*made)->ranks++;
        (*made)->rank += all[rank][1] < key || (all[rank][1] == key && rank < parent->rank);
    }
    return 0;
}
int ncclCommCount(struct comm *comm, int *ranks) { *ranks = comm->ranks; return 0; }
int ncclCommUserRank(struct comm *comm, int *rank) { *rank = comm->rank; return 0; }
int ncclCommGetAsyncError(struct comm *comm, int *error) { *error = 0; return 0; }
SUCCEEDS(ncclGroupStart) SUCCEEDS(ncclGroupEnd) SUCCEEDS(ncclReduceScatter) SUCCEEDS(ncclReduce) SUCCEEDS(ncclSend)
SUCCEEDS(ncclRecv) SUCCEEDS(ncclAlltoAll) SUCCEEDS(ncclCommDestroy) SUCCEEDS(ncclCommFinalize) SUCCEEDS(ncclCommAbort)
SUCCEEDS(ncclCommRegister) SUCCEEDS(ncclCommDeregister) SUCCEEDS(ncclRedOpCreatePreMulSum) SUCCEEDS(ncclRedOpDestroy)
