/* cuFFT, cuSOLVER and cuSPARSE. torch allocates their workspaces, and with no GPU they cannot say how large those are.
 *
 * So each query gets the least that the call may need. What it may need beyond that is kept for the verdict.
 */
#include "standin.h"

enum library { FFT, SOLVER, SPARSE, LIBRARIES };
static size_t doubts[LIBRARIES];
size_t standin_workspace_doubt(int library) { return doubts[library]; }
static size_t between(enum library library, size_t least, size_t most) {
    if (most - least > doubts[library]) doubts[library] = most - least;
    return least;
}

/* cuFFT's manual gives 1 to 8 complex numbers for each element of the batch ("Fourier Transform Setup"). */
enum { REAL_32, REAL_64, REAL_16, COMPLEX_32 = 4, COMPLEX_64, COMPLEX_16 };
int cufftCreate(int *plan) { *plan = 1; return 0; }
int cufftXtMakePlanMany(int plan, int rank, long long *sizes, void *in, long long in_stride, long long in_distance, int in_type,
                        void *out, long long out_stride, long long out_distance, int out_type, long long batch, size_t *bytes,
                        int type) {
    size_t least = batch * (type == COMPLEX_64 ? 16 : type == COMPLEX_16 ? 4 : 8);
    for (int at = 0; at < rank; at++) least *= sizes[at];
    *bytes = between(FFT, least, 8 * least);
    return 0;
}
SUCCEEDS(cufftDestroy) SUCCEEDS(cufftSetAutoAllocation) SUCCEEDS(cufftSetStream) SUCCEEDS(cufftSetWorkArea)
int cufftXtExec(void) { return launch_kernel(); }

/* cuSOLVER's manual gives no sizes. LAPACK's factorizations need less than one copy of the matrix, and its solvers for
 * eigenvalues and singular values up to four, so those are taken as the most. */
enum { FACTORS = 1, SPECTRUM = 4 };
#define SOLVER_CALL(name) SUCCEEDS(cusolverDn##name)
#define QUERY(name, bytes, copies, elements, ...) SOLVER_CALL(name) \
    int cusolverDn##name##_bufferSize(void *handle, __VA_ARGS__) { \
        *count = between(SOLVER, 0, (size_t)(bytes) * (copies) * elements); \
        return 0; \
    }
#define UNUSED_1 long a1
#define UNUSED_2 UNUSED_1, long a2
#define UNUSED_3 UNUSED_2, long a3
#define UNUSED_4 UNUSED_3, long a4
#define UNUSED_6 UNUSED_4, long a5, long a6
#define UNUSED_7 UNUSED_6, long a7
#define UNUSED_11 UNUSED_7, long a8, long a9, long a10, long a11
#define FOR_A_TYPE(T, bytes, orgqr, ormqr, syev) \
    QUERY(T##geqrf, bytes, FACTORS, m * n, int m, int n, UNUSED_2, int *count) \
    QUERY(T##getrf, bytes, FACTORS, m * n, int m, int n, UNUSED_2, int *count) \
    QUERY(T##potrf, bytes, FACTORS, n * n, int side, int n, UNUSED_2, int *count) \
    QUERY(T##sytrf, bytes, FACTORS, n * n, int n, UNUSED_2, int *count) \
    QUERY(T##orgqr, bytes, FACTORS, m * n, int m, int n, UNUSED_4, int *count) \
    QUERY(T##ormqr, bytes, FACTORS, m * n, int side, int transposes, int m, int n, UNUSED_6, int *count) \
    QUERY(T##gesvd, bytes, SPECTRUM, m * n, int m, int n, int *count) \
    QUERY(T##gesvdj, bytes, SPECTRUM, m * n, int job, int is_thin, int m, int n, UNUSED_7, int *count) \
    QUERY(T##gesvdjBatched, bytes, SPECTRUM, m * n * batch, int job, int m, int n, UNUSED_7, int *count, void *options, int batch) \
    QUERY(T##gesvdaStridedBatched, bytes, SPECTRUM, m * n * batch, int job, int rank, int m, int n, UNUSED_11, int *count, int batch) \
    QUERY(T##syev##d, bytes, SPECTRUM, n * n, int job, int side, int n, UNUSED_3, int *count) \
    QUERY(T##syev##j, bytes, SPECTRUM, n * n, int job, int side, int n, UNUSED_3, int *count) \
    QUERY(T##syev##jBatched, bytes, SPECTRUM, n * n * batch, int job, int side, int n, UNUSED_3, int *count, void *options, int batch) \
    SOLVER_CALL(T##getrs) SOLVER_CALL(T##potrs) SOLVER_CALL(T##potrfBatched) SOLVER_CALL(T##potrsBatched)
FOR_A_TYPE(S, 4, orgqr, ormqr, syev) FOR_A_TYPE(D, 8, orgqr, ormqr, syev)
FOR_A_TYPE(C, 8, ungqr, unmqr, heev) FOR_A_TYPE(Z, 16, ungqr, unmqr, heev)

/* These take the type as an argument, and ask for a workspace on the host too. */
#define WIDE_QUERY(name, copies, elements, ...) SOLVER_CALL(X##name) \
    int cusolverDnX##name##_bufferSize(void *handle, __VA_ARGS__) { \
        size_t bytes = type == COMPLEX_64 ? 16 : type == REAL_32 ? 4 : 8; \
        *on_host = 0, *on_device = between(SOLVER, 0, bytes * (copies) * elements); \
        return 0; \
    }
#define SIZES size_t *on_device, size_t *on_host
WIDE_QUERY(potrf, FACTORS, n * n, void *options, int side, long n, int type, UNUSED_3, SIZES)
WIDE_QUERY(geqrf, FACTORS, m * n, void *options, long m, long n, int type, UNUSED_4, int compute_type, SIZES)
WIDE_QUERY(sytrs, FACTORS, n * n, int side, long n, long columns, int type, UNUSED_6, SIZES)
WIDE_QUERY(syevd, SPECTRUM, n * n, void *options, int job, int side, long n, int type, UNUSED_4, int compute_type, SIZES)
WIDE_QUERY(syevBatched, SPECTRUM, n * n * batch, void *options, int job, int side, long n, int type, UNUSED_4, int compute_type, SIZES, long batch)
WIDE_QUERY(geev, SPECTRUM, n * n, void *options, int left, int right, long n, int type, UNUSED_11, SIZES)
MAKES_HANDLE(cusolverDnCreate) MAKES_HANDLE(cusolverDnCreateParams) MAKES_HANDLE(cusolverDnCreateGesvdjInfo)
MAKES_HANDLE(cusolverDnCreateSyevjInfo) FREES_HANDLE(cusolverDnDestroy) FREES_HANDLE(cusolverDnDestroyParams)
FREES_HANDLE(cusolverDnDestroyGesvdjInfo) FREES_HANDLE(cusolverDnDestroySyevjInfo)
SOLVER_CALL(SetStream) SOLVER_CALL(Xpotrs) SOLVER_CALL(XsyevjSetSortEig)
SOLVER_CALL(XgesvdjSetMaxSweeps) SOLVER_CALL(XgesvdjSetSortEig) SOLVER_CALL(XgesvdjSetTolerance)

/* cuSPARSE's manual gives no sizes either. Two indexes for each stored element are taken as the most. */
#define MOST_FOR(elements) between(SPARSE, 0, (size_t)(elements) * 16)
static int make_matrix(long **matrix, long elements) { *(*matrix = malloc(sizeof elements)) = elements; return 0; }
int cusparseCreateCoo(long **matrix, long rows, long columns, long elements) { return make_matrix(matrix, elements); }
int cusparseCreateCsr(long **matrix, long rows, long columns, long elements) { return make_matrix(matrix, elements); }
int cusparseSpMM_bufferSize(UNUSED_4, long *matrix, long b1, long b2, long b3, long b4, long b5, size_t *bytes) {
    return *bytes = MOST_FOR(*matrix);
}
int cusparseSpMV_bufferSize(UNUSED_3, long *matrix, long b1, long b2, long b3, long b4, long b5, size_t *bytes) {
    return *bytes = MOST_FOR(*matrix);
}
int cusparseSDDMM_bufferSize(UNUSED_7, long *matrix, long b1, long b2, size_t *bytes) { return *bytes = MOST_FOR(*matrix); }
int cusparseXcoosort_bufferSizeExt(UNUSED_3, int elements, long b1, long b2, size_t *bytes) { return *bytes = MOST_FOR(elements); }
int cusparseXcsrsort_bufferSizeExt(UNUSED_3, int elements, long b1, long b2, size_t *bytes) { return *bytes = MOST_FOR(elements); }
MAKES_HANDLE(cusparseCreate) MAKES_HANDLE(cusparseCreateDnMat) MAKES_HANDLE(cusparseCreateDnVec) MAKES_HANDLE(cusparseCreateMatDescr)
FREES_HANDLE(cusparseDestroy) FREES_HANDLE(cusparseDestroyDnMat) FREES_HANDLE(cusparseDestroyDnVec)
FREES_HANDLE(cusparseDestroyMatDescr) FREES_HANDLE(cusparseDestroySpMat)
SUCCEEDS(cusparseSetStream) SUCCEEDS(cusparseSetPointerMode) SUCCEEDS(cusparseSetMatType) SUCCEEDS(cusparseSetMatIndexBase)
SUCCEEDS(cusparseCsrSetStridedBatch) SUCCEEDS(cusparseDnMatSetStridedBatch) SUCCEEDS(cusparseCreateIdentityPermutation)
SUCCEEDS(cusparseSpMM) SUCCEEDS(cusparseSpMV) SUCCEEDS(cusparseSDDMM) SUCCEEDS(cusparseSDDMM_preprocess)
SUCCEEDS(cusparseXcoo2csr) SUCCEEDS(cusparseXcoosortByRow) SUCCEEDS(cusparseXcsrsort)
SUCCEEDS(cusparseSbsrmm) SUCCEEDS(cusparseDbsrmm) SUCCEEDS(cusparseCbsrmm) SUCCEEDS(cusparseZbsrmm)
SUCCEEDS(cusparseSbsrmv) SUCCEEDS(cusparseDbsrmv) SUCCEEDS(cusparseCbsrmv) SUCCEEDS(cusparseZbsrmv)
