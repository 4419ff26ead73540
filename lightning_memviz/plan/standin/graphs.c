/* CUDA graphs. torch gives what is allocated during a capture a private pool, and a replay allocates nothing. */
#include "standin.h"

static unsigned long long captures;
static int is_capturing; /* each stream but the default one is taken to have joined the capture */

int cudaStreamBeginCapture(void) { captures++, is_capturing = 1; return 0; }
int cudaStreamEndCapture(void *stream, void **graph) { *graph = &captures, is_capturing = 0; return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = is_capturing && stream; return 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *id, void **graph) {
    if (id) *id = captures;
    if (graph) *graph = &captures;
    return cudaStreamIsCapturing(stream, status);
}
int cudaStreamGetCaptureInfo_v2(void *stream, int *status, unsigned long long *id, void **graph) {
    return cudaStreamGetCaptureInfo(stream, status, id, graph);
}
int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) { *count = 1; return 0; }
int cudaGraphLaunch(void) { return launch_kernel(); }
MAKES_HANDLE(cudaGraphInstantiate) MAKES_HANDLE(cudaGraphInstantiateWithFlags) FREES_HANDLE(cudaGraphExecDestroy)
MAKES_HANDLE(cudaUserObjectCreate) SUCCEEDS(cudaUserObjectRelease) SUCCEEDS(cudaGraphRetainUserObject) SUCCEEDS(cudaGraphDestroy)
