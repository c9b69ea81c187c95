// cuBLAS's general matrix product, for real types, with the argument rules of its manual.
#include <cublas_api.h>

#include <algorithm>
#include <vector>

#include "device.h"

struct cublasContext {
    cudaStream_t stream;
    cublasMath_t math;
    void* workspace;
    size_t workspace_bytes;
};

// Column-major. `rows` and `columns` are those in memory, before any transpose.
struct Matrix {
    const void* address;
    cudaDataType type;
    long leading, stride, rows, columns;
    bool transposed, listed;  // if listed, `address` is that of a table of pointers

    long size() const { return type == CUDA_R_16F ? 2 : type == CUDA_R_32F ? 4 : 8; }

    // Calls visit(element, row, column) on matrix `i` of the batch, as the product sees it.
    template <typename Visit>
    void for_each(long i, Visit visit) const {
        auto start = listed ? *(char**)contents((char**)address + i, 8)
                            : (char*)address + i * stride * size();
        if ((u64)start % size()) device_fault(MISALIGNED, (u64)start);
        void* data =
            contents(start, rows && columns ? ((columns - 1) * leading + rows) * size() : 0);
        auto walk = [&](auto* at) {
            for (long c = 0; c < columns; c++)
                for (long r = 0; r < rows; r++)
                    visit(at[c * leading + r], transposed ? c : r, transposed ? r : c);
        };
        if (type == CUDA_R_16F)
            walk((_Float16*)data);
        else if (type == CUDA_R_32F)
            walk((float*)data);
        else
            walk((double*)data);
    }
};

template <typename T>
static void multiply(Matrix A, Matrix B, Matrix C, long k, long batch, T alpha, T beta) {
    long m = C.rows, n = C.columns;
    std::vector<T> a(m * k), b(k * n), sums(m * n);
    for (long i = 0; i < batch; i++) {
        A.for_each(i, [&](auto x, long r, long c) { a[c * m + r] = x; });
        B.for_each(i, [&](auto x, long r, long c) { b[c * k + r] = x; });
        std::fill(sums.begin(), sums.end(), 0);
        for (long c = 0; c < n; c++)
            for (long j = 0; j < k; j++) {
                T* __restrict to = &sums[c * m];
                T* from = &a[j * m];
                T factor = b[c * k + j];
                for (long r = 0; r < m; r++) to[r] += from[r] * factor;
            }
        C.for_each(i, [&](auto& x, long r, long c) {
            x = alpha * sums[c * m + r] + (beta ? beta * T(x) : 0);
        });
    }
}

static cublasStatus_t gemm(cublasHandle_t handle, int transpose_a, int transpose_b, int m, int n,
                           int k, const void* alpha, Matrix A, Matrix B, const void* beta, Matrix C,
                           int batch, int compute, int algorithm) {
    if (!handle) return refuse(CUBLAS_STATUS_NOT_INITIALIZED, "cuBLAS: no handle");
    A.transposed = transpose_a;
    A.rows = transpose_a ? k : m;
    A.columns = transpose_a ? m : k;
    B.transposed = transpose_b;
    B.rows = transpose_b ? n : k;
    B.columns = transpose_b ? k : n;
    C.rows = m;
    C.columns = n;
    if (std::min({m, n, k, batch, transpose_a, transpose_b}) < 0 ||
        std::max(transpose_a, transpose_b) > CUBLAS_OP_C || !alpha || !beta)
        return refuse(CUBLAS_STATUS_INVALID_VALUE, "cuBLAS: a size, a transpose or a factor");
    for (const Matrix& x : {A, B, C})
        if (x.leading < std::max(1l, x.rows))
            return refuse(CUBLAS_STATUS_INVALID_VALUE, "cuBLAS: a leading dimension");
    bool in_float = compute == CUBLAS_COMPUTE_32F &&
                    (A.type == CUDA_R_32F || A.type == CUDA_R_16F) &&
                    (C.type == A.type || C.type == CUDA_R_32F);
    bool in_double = compute == CUBLAS_COMPUTE_64F && A.type == CUDA_R_64F && C.type == A.type;
    if (A.type != B.type || !(in_float || in_double) ||
        (algorithm != CUBLAS_GEMM_DEFAULT && algorithm != CUBLAS_GEMM_DEFAULT_TENSOR_OP))
        return refuse(CUBLAS_STATUS_NOT_SUPPORTED, "cuBLAS: these types or this algorithm");
    // A batch's results may follow one another, or be interleaved within each column.
    bool results_apart = C.stride >= (n - 1) * C.leading + m ||
                         (C.stride >= m && (n == 1 || (batch - 1) * C.stride + m <= C.leading));
    if (m && n &&
        ((batch > 1 && !C.listed && !results_apart) || C.address == A.address ||
         C.address == B.address))
        return refuse(CUBLAS_STATUS_INVALID_VALUE,
                      "cuBLAS: the results overlap each other or an operand");
    double factors[2] = {in_float ? *(float*)alpha : *(double*)alpha,
                         in_float ? *(float*)beta : *(double*)beta};
    cudaError_t error = enqueue(handle->stream, "cuBLAS", [=, context = *handle] {
        contents(context.workspace, context.workspace_bytes);  // faults if it has been freed
        in_float ? multiply<float>(A, B, C, k, batch, factors[0], factors[1])
                 : multiply<double>(A, B, C, k, batch, factors[0], factors[1]);
    });
    return error ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
    *handle = new cublasContext{};
    return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t math) {
    handle->math = math;
    return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t* math) {
    *math = handle->math;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
    cudaDeviceSynchronize();  // as the manual says, which spoils any capture
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
    *handle = {stream, handle->math};
    return CUBLAS_STATUS_SUCCESS;  // it forgets the workspace
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t bytes) {
    if ((u64)workspace % 256)
        return refuse(CUBLAS_STATUS_INVALID_VALUE, "cuBLAS: the workspace's alignment");
    handle->workspace = workspace;
    handle->workspace_bytes = bytes;
    return CUBLAS_STATUS_SUCCESS;
}

// The parameters that every product starts with.
#define HANDLE_AND_SHAPE                                                                        \
    cublasHandle_t handle, cublasOperation_t transpose_a, cublasOperation_t transpose_b, int m, \
        int n, int k

cublasStatus_t cublasGemmStridedBatchedEx(HANDLE_AND_SHAPE, const void* alpha, const void* A,
                                          cudaDataType a_type, int lda, long long a_stride,
                                          const void* B, cudaDataType b_type, int ldb,
                                          long long b_stride, const void* beta, void* C,
                                          cudaDataType c_type, int ldc, long long c_stride,
                                          int batch, cublasComputeType_t compute,
                                          cublasGemmAlgo_t algorithm) {
    return gemm(handle, transpose_a, transpose_b, m, n, k, alpha, {A, a_type, lda, a_stride},
                {B, b_type, ldb, b_stride}, beta, {C, c_type, ldc, c_stride}, batch, compute,
                algorithm);
}

cublasStatus_t cublasGemmEx(HANDLE_AND_SHAPE, const void* alpha, const void* A, cudaDataType a_type,
                            int lda, const void* B, cudaDataType b_type, int ldb, const void* beta,
                            void* C, cudaDataType c_type, int ldc, cublasComputeType_t compute,
                            cublasGemmAlgo_t algorithm) {
    return gemm(handle, transpose_a, transpose_b, m, n, k, alpha, {A, a_type, lda},
                {B, b_type, ldb}, beta, {C, c_type, ldc}, 1, compute, algorithm);
}

#define BATCHED(name, T, type, compute)                                                       \
    cublasStatus_t name(HANDLE_AND_SHAPE, const T* alpha, const T* const A[], int lda,        \
                        const T* const B[], int ldb, const T* beta, T* const C[], int ldc,    \
                        int batch) {                                                          \
        auto table = [](const void* x, int leading) {                                         \
            return Matrix{x, type, leading, 0, 0, 0, 0, true};                                \
        };                                                                                    \
        return gemm(handle, transpose_a, transpose_b, m, n, k, alpha, table(A, lda),          \
                    table(B, ldb), beta, table(C, ldc), batch, compute, CUBLAS_GEMM_DEFAULT); \
    }
BATCHED(cublasSgemmBatched, float, CUDA_R_32F, CUBLAS_COMPUTE_32F)
BATCHED(cublasDgemmBatched, double, CUDA_R_64F, CUBLAS_COMPUTE_64F)
