/* The runtime's streams, events and kernels. All work is finished as soon as it is queued. */
#include "standin.h"

MAKES_HANDLE(cudaStreamCreate) MAKES_HANDLE(cudaStreamCreateWithFlags) MAKES_HANDLE(cudaStreamCreateWithPriority)
MAKES_HANDLE(cudaEventCreate) MAKES_HANDLE(cudaEventCreateWithFlags) FREES_HANDLE(cudaEventDestroy)
SUCCEEDS(cudaStreamDestroy) SUCCEEDS(cudaStreamQuery) SUCCEEDS(cudaStreamWaitEvent) SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventRecord) SUCCEEDS(cudaEventRecordWithFlags) SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(__cudaGetKernel) SUCCEEDS(__cudaPushCallConfiguration) SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(cudaFuncSetAttribute) SUCCEEDS(cudaProfilerStart) SUCCEEDS(cudaProfilerStop)

int cudaLaunchKernel(void) { return launch_kernel(); }
int cudaLaunchKernelExC(void) { return launch_kernel(); }
int __cudaLaunchKernel(void) { return launch_kernel(); }
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) { function(data); return 0; }

static long waits;
long standin_synchronizations(void) { return waits; }
static int count_wait(void) { __atomic_add_fetch(&waits, 1, __ATOMIC_SEQ_CST); return 0; }
int cudaDeviceSynchronize(void) { return count_wait(); }
int cudaStreamSynchronize(void) { return count_wait(); }
int cudaEventSynchronize(void) { return count_wait(); }

int cudaEventElapsedTime(float *ms) { *ms = 10; return 0; } /* autotuners divide by it */
int cudaEventElapsedTime_v2(float *ms) { return cudaEventElapsedTime(ms); }
int cudaStreamGetPriority(void *stream, int *priority) { *priority = 0; return 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 2; return 0; }

/* Of the kernels that the card would run. CUB refuses one that it was not built for. */
static int kernels_version;
void standin_set_kernels_version(int version) { kernels_version = version; }

struct function_attributes { size_t memory_sizes[3]; int threads, registers, ptx_version, binary_version, rest[26]; };
int cudaFuncGetAttributes(struct function_attributes *found) {
    int version = kernels_version ?: settings.capability;
    *found = (struct function_attributes){.threads = 1024, .registers = 32, .ptx_version = version, .binary_version = version};
    return 0;
}
