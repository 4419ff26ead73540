/* NVML: for the device count, the out-of-memory message, and each process's share of a device. */
#include "standin.h"

struct process { unsigned pid; unsigned long long bytes; unsigned instances[2]; };

int nvmlDeviceGetCount_v2(int *count) { *count = settings.devices; return 0; }
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count) { *count = 0; return 0; }
SUCCEEDS(nvmlInit) SUCCEEDS(nvmlInit_v2) SUCCEEDS(nvmlDeviceGetHandleByPciBusId_v2)
SUCCEEDS(nvmlDeviceGetNvLinkRemoteDeviceType) SUCCEEDS(nvmlDeviceGetNvLinkRemotePciInfo_v2)
SUCCEEDS(nvmlSystemGetCudaDriverVersion_v2) SUCCEEDS(nvmlDeviceGetGpuFabricInfoV)

/* A handle is the device's number, which is also the last digit of its UUID. */
int nvmlDeviceGetHandleByUUID(const char *uuid, intptr_t *device) {
    *device = strtol(uuid + strlen(uuid) - 1, NULL, 16);
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t device, unsigned *count, struct process *found) {
    unsigned own = getpid() + (settings.is_in_a_container ? 1 : 0);
    found[0] = (struct process){.pid = own, .bytes = held_by_this_process(device)};
    found[1] = (struct process){.pid = own + 1, .bytes = settings.neighbour_bytes};
    *count = settings.neighbour_bytes ? 2 : 1;
    return 0;
}
