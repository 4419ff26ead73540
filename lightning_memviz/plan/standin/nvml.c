/* NVML: for the device count, and the out-of-memory message. */
#include "standin.h"

int nvmlDeviceGetCount_v2(int *count) { *count = settings.devices; return 0; }
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count) { *count = 0; return 0; }
SUCCEEDS(nvmlInit) SUCCEEDS(nvmlInit_v2) SUCCEEDS(nvmlDeviceGetHandleByPciBusId_v2)
SUCCEEDS(nvmlDeviceGetNvLinkRemoteDeviceType) SUCCEEDS(nvmlDeviceGetNvLinkRemotePciInfo_v2)
SUCCEEDS(nvmlSystemGetCudaDriverVersion_v2) SUCCEEDS(nvmlDeviceGetGpuFabricInfoV)
