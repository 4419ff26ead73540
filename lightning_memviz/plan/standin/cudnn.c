/* cuDNN. The real library chooses each engine and says how much memory it needs, and nothing is run.
 *
 * With no GPU it cannot make a handle. From 9.8 on, its graph API takes a description of the card in place of one.
 */
#include "standin.h"

#include <dlfcn.h>
#include <pthread.h>

enum kind { EXECUTION_PLAN = 5, DEVICE = 38 };
enum attribute {
    HEURISTIC_GRAPH = 201, HEURISTIC_DEVICE = 204, CONFIG_WORKSPACE = 303, PLAN_CONFIG = 401, PLAN_WORKSPACE = 402,
    PLAN_JSON = 405, ENGINE_GRAPH = 1300, ENGINE_DEVICE = 1307, DEVICE_JSON = 2702,
};
enum type { HANDLE = 0, INT64 = 3, DESCRIPTOR = 15, CHAR = 24 };
enum { NO_ANSWER = 3000 };

static void *real(const char *name) { return dlsym(dlopen("libcudnn.so.9", RTLD_LAZY), name); }
#define REAL(name) ({ static void *found; (typeof(name) *)(found ?: (found = real(#name))); })

int cudnnBackendCreateDescriptor(int kind, void **made);
int cudnnBackendSetAttribute(void *descriptor, int name, int type, int64_t count, const void *values);
int cudnnBackendFinalize(void *descriptor);

static void *card;
static int card_error;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static void describe_the_card(void) {
    char json[1024];
    int threads = attribute_of_device(THREADS_A_MULTIPROCESSOR);
    int length = snprintf(json, sizeof json,
        "{\"deviceVer\":%d,\"multiProcessorCount\":%d,\"warpSize\":32,\"maxSharedMemoryPerBlock\":49152,"
        "\"maxSharedMemoryPerBlockOptin\":%d,\"reservedSharedMemoryPerBlock\":%d,\"maxRegistersPerSM\":65536,"
        "\"maxCtasPerSM\":%d,\"maxThreadsPerBlock\":1024,\"maxThreadsPerSM\":%d,\"regsPerBlock\":65536,"
        "\"totalGlobalMem\":%zu,\"smClockRateKHz\":1700000,\"memClockRateKHz\":2000000,\"l2CacheSize\":%d,"
        "\"maxBlockSize\":[1024,1024,64],\"maxGridSize\":[2147483647,65535,65535],\"supportCoopLaunch\":1,"
        "\"pciDeviceId\":0,\"isTccDriver\":0,\"cudaDeviceId\":0,\"driverVer\":13000,\"deviceName\":\"\"}",
        settings.capability * 10, settings.multiprocessors, attribute_of_device(SHARED_A_BLOCK_ON_REQUEST),
        settings.capability >= 80 ? 1024 : 0, threads == 2048 ? 32 : settings.capability >= 89 ? 24 : 16, threads,
        81920 * MIB, L2_BYTES);
    REAL(cudnnBackendCreateDescriptor)(DEVICE, &card);
    REAL(cudnnBackendSetAttribute)(card, DEVICE_JSON, CHAR, length + 1, json);
    card_error = REAL(cudnnBackendFinalize)(card);
}

/* A real execution plan would compile kernels. Ours is only a size. Its odd address tells it from cuDNN's descriptors. */
static int64_t *workspace_of(void *descriptor) { return (uintptr_t)descriptor % 2 ? (void *)((char *)descriptor - 1) : NULL; }

int cudnnBackendCreateDescriptor(int kind, void **made) {
    if (kind != EXECUTION_PLAN) return REAL(cudnnBackendCreateDescriptor)(kind, made);
    *made = (char *)calloc(1, sizeof(int64_t)) + 1;
    return 0;
}
int cudnnBackendDestroyDescriptor(void *descriptor) {
    if (!workspace_of(descriptor)) return REAL(cudnnBackendDestroyDescriptor)(descriptor);
    free(workspace_of(descriptor));
    return 0;
}
int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t room, int64_t *count, void *values) {
    int64_t *size = workspace_of(descriptor);
    if (!size) return REAL(cudnnBackendGetAttribute)(descriptor, name, type, room, count, values);
    if (count) *count = name == PLAN_WORKSPACE;
    if (name == PLAN_WORKSPACE) *(int64_t *)values = *size;
    if (name == PLAN_JSON) { /* torch parses it, to look for the engine among those with known faults */
        if (count) *count = sizeof "{}";
        if (room >= sizeof "{}") strcpy(values, "{}");
    }
    return 0;
}
int cudnnBackendSetAttribute(void *descriptor, int name, int type, int64_t count, const void *values) {
    int64_t *size = workspace_of(descriptor), found;
    if (size && name == PLAN_CONFIG && cudnnBackendGetAttribute(*(void **)values, CONFIG_WORKSPACE, INT64, 1, &found, size))
        *size = -1; /* this engine cannot do it */
    if (size || type == HANDLE) return 0;
    if (name == HEURISTIC_GRAPH || name == ENGINE_GRAPH) {
        pthread_once(&once, describe_the_card);
        REAL(cudnnBackendSetAttribute)(descriptor, name == ENGINE_GRAPH ? ENGINE_DEVICE : HEURISTIC_DEVICE, DESCRIPTOR, 1, &card);
    }
    return REAL(cudnnBackendSetAttribute)(descriptor, name, type, count, values);
}
int cudnnBackendFinalize(void *descriptor) {
    int64_t *size = workspace_of(descriptor);
    return size ? NO_ANSWER * (*size < 0) : REAL(cudnnBackendFinalize)(descriptor);
}

/* Whether this cuDNN can work on the description alone. It must also find all that it wants in our driver. */
int standin_has_cudnn(void) {
    size_t (*version)(void) = real("cudnnGetVersion");
    if (!version || version() < 90800) return 0;
    pthread_once(&once, describe_the_card);
    return !card_error;
}

/* The older API needs a handle, and takes a blank one for questions about sizes. */
int cudnnCreate(void **handle) { *handle = calloc(1, 65536); return 0; }
int cudnnGetStream(void *handle, void **stream) { *stream = NULL; return 0; }
FREES_HANDLE(cudnnDestroy) SUCCEEDS(cudnnSetStream)

int cudnnSetRNNDescriptor_v8(void *rnn, int algorithm, int cell, int bias, int direction, int input, int type, int precision,
                             int math, int inputs, int hidden, int projection, int layers, void *dropout, unsigned flags) {
    enum { STANDARD = 0 }; /* the others need to know the card */
    return REAL(cudnnSetRNNDescriptor_v8)(rnn, STANDARD, cell, bias, direction, input, type, precision, math, inputs, hidden,
                                          projection, layers, dropout, flags);
}
int cudnnGetRNNTempSpaceSizes(void *handle, void *rnn, int mode, void *input, size_t *workspace, size_t *reserve) {
    *workspace = 0;
    int error = REAL(cudnnGetRNNTempSpaceSizes)(handle, rnn, mode, input, workspace, reserve);
    return *workspace ? 0 : error; /* it asks for the device once it has worked them out */
}
int cudnnDropoutGetStatesSize(void *handle, size_t *size) { *size = MIB; return 0; }
int cudnnSetDropoutDescriptor(void *descriptor, void *handle, float rate, void *states, size_t size, uint64_t seed) {
    return REAL(cudnnSetDropoutDescriptor)(descriptor, handle, rate, NULL, 0, seed); /* states would launch a kernel */
}
int cudnnRestoreDropoutDescriptor(void *descriptor, void *handle, float rate) {
    return cudnnSetDropoutDescriptor(descriptor, handle, rate, NULL, 0, 0);
}

#define NEEDS_NOTHING(name, ...) int name(__VA_ARGS__, size_t *size) { *size = 0; return 0; }
#define FIVE void *a, void *b, void *c, void *d, void *e
NEEDS_NOTHING(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, FIVE)
NEEDS_NOTHING(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, FIVE, void *f, void *g, void *h)
NEEDS_NOTHING(cudnnGetBatchNormalizationBackwardExWorkspaceSize, FIVE, void *f, void *g, void *h, void *i, void *j)
NEEDS_NOTHING(cudnnGetCTCLossWorkspaceSize_v8, FIVE)
NEEDS_NOTHING(cudnnGetCTCLossWorkspaceSize, FIVE, void *f, void *g, void *h)

#define LAUNCHES(name) int cudnn##name(void) { return launch_kernel(); }
LAUNCHES(BackendExecute) LAUNCHES(RNNForward) LAUNCHES(RNNBackwardData_v8) LAUNCHES(RNNBackwardWeights_v8)
LAUNCHES(BatchNormalizationForwardTrainingEx) LAUNCHES(BatchNormalizationForwardInference) LAUNCHES(BatchNormalizationBackwardEx)
LAUNCHES(CTCLoss) LAUNCHES(CTCLoss_v8) LAUNCHES(SpatialTfSamplerForward) LAUNCHES(SpatialTfSamplerBackward)
LAUNCHES(SpatialTfGridGeneratorForward) LAUNCHES(SpatialTfGridGeneratorBackward)
