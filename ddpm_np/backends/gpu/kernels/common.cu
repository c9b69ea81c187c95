// Put before every other file. launch.py defines STORED, the type of a feature map in memory,
// and LANES, the number of adjacent channels that a thread takes. All arithmetic is in float.
// Grids are flat, and a kernel's first argument is the number of threads that have work.
#include <cuda_fp16.h>

#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

typedef STORED real;
typedef long long int64;
typedef unsigned long long uint64;

INLINE int thread_id() { return blockIdx.x * blockDim.x + threadIdx.x; }

// ---- LANES values, moved to and from memory by one instruction

template <typename T> struct alignas(LANES * sizeof(T)) Lanes { T at[LANES]; };
typedef Lanes<float> Pack;

template <typename T> INLINE Pack load(const T* from) {
    Lanes<T> stored = *(const Lanes<T>*)from;
    Pack pack;
    EACH(l, LANES) pack.at[l] = float(stored.at[l]);
    return pack;
}

// Zeros unless `wanted`. It always reads: behind branches, a thread's loads would wait in turn.
template <typename T> INLINE Pack load_if(bool wanted, const T* array, int64 at) {
    Pack pack = load(array + (wanted ? at : 0));
    EACH(l, LANES) pack.at[l] = wanted ? pack.at[l] : 0;
    return pack;
}

template <typename T> INLINE void store(T* to, Pack pack) {
    Lanes<T> stored;
    EACH(l, LANES) stored.at[l] = T(pack.at[l]);
    *(Lanes<T>*)to = stored;
}

// Weights are constants once the loops are unrolled, so the zeros cost nothing.
INLINE void add(Pack& sum, Pack term, float weight = 1) {
    if (weight != 0) EACH(l, LANES) sum.at[l] += weight * term.at[l];
}

// ---- A thread's share of a matrix: LANES columns of every `step`-th row

struct Strip {
    int column, first, step, rows, columns;
    INLINE Strip(int threads, int rows, int columns) : rows(rows), columns(columns) {
        int across = columns / LANES;
        column = thread_id() % across * LANES;
        first = thread_id() / across, step = threads / across;
    }
    INLINE int64 at(int row) const { return (int64)row * columns + column; }
};
#define EACH_ROW(row, strip) \
    _Pragma("unroll 4") for (int row = strip.first; row < strip.rows; row += strip.step)

// ---- The 32 threads of a warp working on one row. Each of them gets the result.

#define WARP 32
#define ACROSS_WARP(i, count) \
    _Pragma("unroll 4") for (int i = thread_id() % WARP; i < (count); i += WARP)

INLINE float warp_sum(float value) {
    EACH(bit, 5) value += __shfl_xor_sync(0xffffffff, value, 1 << bit);
    return value;
}

INLINE float warp_max(float value) {
    EACH(bit, 5) value = fmaxf(value, __shfl_xor_sync(0xffffffff, value, 1 << bit));
    return value;
}
