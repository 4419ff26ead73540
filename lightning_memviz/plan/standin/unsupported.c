/* What is not emulated. Each of these fails, and leaves its name for the plan's message. */
#include "standin.h"

static const char *wanted;
const char *standin_unsupported(void) { return wanted; }

#define REFUSES(name, what, error) int name() { wanted = what; return error; }
#define NOT_INITIALIZED 1

#define BOTH_SPARSE(name) REFUSES(cusparse##name, "a sum or a product of two sparse matrices", NOT_INITIALIZED)
#define SPARSE_SOLVER(name) REFUSES(cusparse##name, "cuSPARSE's triangular solver", NOT_INITIALIZED)

BOTH_SPARSE(SpGEMM_createDescr) BOTH_SPARSE(Scsrgeam2_bufferSizeExt) BOTH_SPARSE(Dcsrgeam2_bufferSizeExt)
BOTH_SPARSE(Ccsrgeam2_bufferSizeExt) BOTH_SPARSE(Zcsrgeam2_bufferSizeExt)
SPARSE_SOLVER(SpSM_createDescr) SPARSE_SOLVER(SpSV_createDescr) SPARSE_SOLVER(CreateBsrsm2Info) SPARSE_SOLVER(CreateBsrsv2Info)
REFUSES(cusparseLtInit, "cuSPARSELt", NOT_INITIALIZED)
REFUSES(cudaGraphConditionalHandleCreate, "a condition within a CUDA graph", fail(NOT_SUPPORTED))
REFUSES(cudaMallocAsync, "cudaMallocAsync", fail(NOT_SUPPORTED))
REFUSES(cudaDeviceGetDefaultMemPool, "cudaMallocAsync", fail(NOT_SUPPORTED))
REFUSES(ncclMemAlloc, "NCCL's own allocator", NOT_INITIALIZED)
