/* cuBLAS. Its workspaces are torch's own allocations. */
#include "standin.h"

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
SUCCEEDS(cublasCgemm_v2) SUCCEEDS(cublasZgemm_v2) SUCCEEDS(cublasCgemmStridedBatched) SUCCEEDS(cublasZgemmStridedBatched)
SUCCEEDS(cublasCgemv_v2) SUCCEEDS(cublasZgemv_v2) SUCCEEDS(cublasCdotc_v2) SUCCEEDS(cublasCdotu_v2)
SUCCEEDS(cublasZdotc_v2) SUCCEEDS(cublasZdotu_v2) SUCCEEDS(cublasSetSmCountTarget) SUCCEEDS(cublasLtMatmulAlgoCheck)
SUCCEEDS(cublasLtMatmulAlgoInit) SUCCEEDS(cublasLtMatmulAlgoConfigGetAttribute) SUCCEEDS(cublasLtMatmulAlgoConfigSetAttribute)

#define FOR_EACH_TYPE(name) SUCCEEDS(cublasS##name) SUCCEEDS(cublasD##name) SUCCEEDS(cublasC##name) SUCCEEDS(cublasZ##name)
FOR_EACH_TYPE(trsm_v2) FOR_EACH_TYPE(trsmBatched) FOR_EACH_TYPE(getrfBatched) FOR_EACH_TYPE(getrsBatched)
FOR_EACH_TYPE(geqrfBatched) FOR_EACH_TYPE(gelsBatched)
