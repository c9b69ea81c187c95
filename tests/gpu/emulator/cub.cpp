// CuPy's whole-array and last-axis reductions call CUB kernels that ship as machine code for cards.
// These loops take the place of CuPy's entry points to them, so that its choice of path, its
// workspace and its result types stay as they are by default.
#include <cstdint>
#include <cstdlib>

#include "device.h"

// CuPy's numbers for the operations.
enum { SUM = 0, MIN = 1, MAX = 2, PRODUCT = 7 };

// CuPy ignores CUB's status, so only stopping can show that a result is missing.
[[noreturn]] static size_t unsupported() { exit(refuse(1, "this CUB call is not emulated")); }

template <typename T, typename Wide = T>
static void reduce(void* input, void* output, size_t rows, size_t length, int op) {
    T* in = (T*)contents(input, rows * length * sizeof(T));
    T* out = (T*)contents(output, rows * sizeof(T));
    for (size_t row = 0; row < rows; row++) {
        Wide result = op == SUM ? 0 : op == PRODUCT ? 1 : *in;
        for (T* end = in + length; in < end; in++) {
            Wide value = *in;
            if (op == SUM)
                result += value;
            else if (op == PRODUCT)
                result *= value;
            else if (value != value || (op == MIN ? value < result : value > result))
                result = value;  // NaN wins, as in NumPy
        }
        out[row] = result;
    }
}

void cub_device_segmented_reduce(void* workspace, size_t& bytes, void* input, void* output,
                                 int rows, int length, cudaStream_t stream, int op, int type) {
    // In the order of CuPy's numbers for the types.
    static const auto by_type = {reduce<int8_t>,        reduce<uint8_t>,  reduce<int16_t>,
                                 reduce<uint16_t>,      reduce<int32_t>,  reduce<uint32_t>,
                                 reduce<int64_t>,       reduce<uint64_t>, reduce<_Float16>,
                                 reduce<float, double>, reduce<double>};
    if (type >= (int)by_type.size() || (op > MAX && op != PRODUCT)) unsupported();
    enqueue(stream, "CUB", [=] {
        contents(workspace, bytes);  // faults if it has been freed
        by_type.begin()[type](input, output, rows, length, op);
    });
}

void cub_device_reduce(void* workspace, size_t& bytes, void* input, void* output, int length,
                       cudaStream_t stream, int op, int type) {
    cub_device_segmented_reduce(workspace, bytes, input, output, 1, length, stream, op, type);
}

size_t cub_device_reduce_get_workspace_size(void*, void*, int, cudaStream_t, int, int) {
    return 4096;
}
size_t cub_device_segmented_reduce_get_workspace_size(void*, void*, int, int, cudaStream_t, int,
                                                      int) {
    return 1;
}
size_t cub_device_scan_get_workspace_size(void*, void*, int, cudaStream_t, int, int) {
    return unsupported();
}
size_t cub_device_histogram_even_get_workspace_size(void*, void*, int, int, int, size_t,
                                                    cudaStream_t, int) {
    return unsupported();
}
size_t cub_device_histogram_range_get_workspace_size(void*, void*, int, void*, size_t, cudaStream_t,
                                                     int) {
    return unsupported();
}
