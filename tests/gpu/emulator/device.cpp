// One CUDA device: the public runtime and driver functions that CuPy calls.
// Work is done at once, by the calling thread, unless its stream is being captured.
#include "device.h"

#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>
#include <xmmintrin.h>

#include <chrono>
#include <csetjmp>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

using std::string, std::vector;
using Blocks = std::map<u64, size_t>;  // each block's address and size
using Clock = std::chrono::steady_clock;

struct Work {
    const char* name;
    std::function<void()> run;
};

// CUDA's headers leave these types opaque.
struct CUgraph_st {
    vector<Work> work;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUstream_st {
    unsigned flags;
    cudaStreamCaptureMode mode;
    bool invalid;
    CUgraph_st* graph;
};
struct CUevent_st {
    Clock::time_point time;
    bool captured;
};

static long setting(const char* name, long otherwise) {
    return getenv(name) ? atol(getenv(name)) : otherwise;
}

constexpr u32 MAX_SHARED_BYTES = 48 << 10;
static const size_t capacity = setting("CUDA_ON_CPU_MIB", 4096) << 20;
static const int arch = setting("CUDA_ON_CPU_ARCH", 90);
// A dry device only copies: its results are wrong, but its sizes are right.
static const bool dry = setting("CUDA_ON_CPU_DRY", 0);

// These are never destroyed, because CuPy frees memory while the process exits.
static std::recursive_mutex& mutex = *new std::recursive_mutex;
static Blocks& allocations = *new Blocks;
static Blocks& pinned = *new Blocks;
static std::set<cudaStream_t>& capturing = *new std::set<cudaStream_t>;

// counters.py has the same fields in the same order, and says what they mean.
static struct Counters {
    u64 operations, waits, captures, replays, device_bytes, peak_device_bytes, pinned_bytes,
        modules, allocations;
} counters;

// Every call fails after a kernel's fault, and in a program that bin/run did not start.
static cudaError_t sticky_error = getenv("CUDA_ON_CPU_HOME") ? cudaSuccess : cudaErrorNoDevice;
static const char* running_name;
static jmp_buf on_fault;

#define LOCK_AND_CHECK           \
    std::lock_guard lock(mutex); \
    if (sticky_error) return sticky_error
#define RETURN_IF_FAILED(call) \
    if (cudaError_t error = call) return error

void report(const char* what, const char* why) {
    fprintf(stderr, "cuda-on-cpu: %s: %s\n", what, why);
}

extern "C" void cuda_on_cpu_counters(Counters* copy) {
    std::lock_guard lock(mutex);
    *copy = counters;
}

__attribute__((destructor)) static void print_counts() {
    if (setting("CUDA_ON_CPU_COUNTS", 0) && counters.operations)
        fprintf(stderr,
                "cuda-on-cpu: %llu operations, %llu waits, %llu captures, %llu replays, "
                "%llu allocations, peak %.1f MiB\n",
                counters.operations, counters.waits, counters.captures, counters.replays,
                counters.allocations, counters.peak_device_bytes / 1048576.);
}

// ---- Running and recording

void device_fault(int error, u64 address) {
    sticky_error = cudaError_t(error);
    fprintf(stderr, "cuda-on-cpu: %s: %s at %#llx\n", running_name, cudaGetErrorName(sticky_error),
            address);
    longjmp(on_fault, 1);
}

static bool inside(const Blocks& blocks, u64 address, size_t bytes) {
    auto next = blocks.upper_bound(address);
    if (next == blocks.begin()) return false;
    auto [start, size] = *std::prev(next);
    return address + bytes <= start + size;
}

u8* device_outside(u64 address) {
    Dl_info module;
    if (inside(pinned, address, 1) || dladdr((void*)address, &module)) return (u8*)address;
    device_fault(ILLEGAL_ADDRESS, address);
}

void* contents(const void* address, size_t bytes) {
    if (bytes && !inside(allocations, (u64)address, bytes))
        device_fault(ILLEGAL_ADDRESS, (u64)address);
    return (u8*)address + SPAN;
}

static void perform(const Work& work) {
    unsigned control = _mm_getcsr();  // kernels change the rounding and flush subnormals
    running_name = work.name;
    counters.operations++;
    if (sticky_error || (dry && strcmp(running_name, "memcpy"))) return;
    if (!setjmp(on_fault)) work.run();
    _mm_setcsr(control);
}

static bool is_legacy(cudaStream_t stream) { return stream <= cudaStreamLegacy; }

// Invalidates every capture that `forbids` this call.
template <typename Test>
static cudaError_t spoil_captures(const char* why, cudaError_t error, Test forbids) {
    bool any = false;
    for (cudaStream_t stream : capturing)
        if (forbids(stream)) any = stream->invalid = true;
    return any ? refuse(error, why) : cudaSuccess;
}

static cudaError_t may_use(cudaStream_t stream) {
    return spoil_captures("the legacy stream, while a blocking one is captured",
                          cudaErrorStreamCaptureImplicit, [&](auto captured) {
                              return is_legacy(stream) &&
                                     !(captured->flags & cudaStreamNonBlocking);
                          });
}

static cudaError_t may_wait(cudaStream_t stream) {
    RETURN_IF_FAILED(may_use(stream));
    return spoil_captures("waiting for a captured stream", cudaErrorStreamCaptureUnsupported,
                          [&](auto captured) { return captured == stream; });
}

static cudaError_t may_allocate() {
    return spoil_captures(
        "allocating or freeing in a strict capture", cudaErrorStreamCaptureUnsupported,
        [](auto captured) { return captured->mode != cudaStreamCaptureModeRelaxed; });
}

cudaError_t enqueue(cudaStream_t stream, const char* name, std::function<void()> work) {
    LOCK_AND_CHECK;
    RETURN_IF_FAILED(may_use(stream));
    if (capturing.count(stream)) {
        if (stream->invalid) return cudaErrorStreamCaptureInvalidated;
        stream->graph->work.push_back({name, std::move(work)});
    } else {
        if (!capturing.empty()) report("ran during a capture, and is not in its graph", name);
        perform({name, std::move(work)});
    }
    return cudaSuccess;  // as on a card, a later call reports a fault
}

// Lets the warp operation that `waiter` is at go on, if all of its lanes have arrived or ended.
static bool exchange(const Kernel& kernel, Thread* warp, u32 lanes, u32 waiter) {
    u32 mask = warp[waiter].mask, arrived = 0;
    for (u32 lane = 0; lane < lanes; lane++) {
        if (!(mask >> lane & 1) || warp[lane].state == DONE) continue;
        if (warp[lane].state != AT_WARP || warp[lane].mask != mask) return false;
        arrived |= 1u << lane;
    }
    for (u32 lane = 0; lane < 32; lane++)
        warp->block->offers[lane] = arrived >> lane & 1 ? warp[lane].offer : ~0u;
    for (u32 lane = 0; lane < lanes; lane++)
        if (arrived >> lane & 1) warp[lane].state = kernel.run(warp + lane);
    return arrived;
}

// Runs each warp as far as the next barrier, and repeats until no thread waits at one.
static void run_block(const Kernel& kernel, vector<Thread>& threads) {
    for (Thread& thread : threads) {
        thread.state = READY;
        thread.resume = 0;
    }
    for (bool waiting = true; std::exchange(waiting, false);)
        for (size_t first = 0; first < threads.size(); first += 32) {
            Thread* warp = &threads[first];
            u32 lanes = std::min<size_t>(32, threads.size() - first);
            for (u32 lane = 0; lane < lanes; lane++)
                if (warp[lane].state != DONE) warp[lane].state = kernel.run(warp + lane);
            // An exchange may bring earlier lanes to their next one, so look again from lane 0.
            for (u32 lane = 0; lane < lanes;)
                lane = warp[lane].state == AT_WARP && exchange(kernel, warp, lanes, lane)
                           ? 0
                           : lane + 1;
            for (u32 lane = 0; lane < lanes; lane++) {
                if (warp[lane].state == AT_WARP)
                    device_fault(ILLEGAL_INSTRUCTION, 0);  // a deadlock
                waiting |= warp[lane].state == AT_BARRIER;
            }
        }
}

static void run_grid(const Kernel& kernel, Block block, vector<string> values) {
    auto [nx, ny, nz] = block.ntid;
    size_t words = kernel.frame_words + kernel.frame_words % 2;  // frames align to 16 bytes
    vector<u8*> arguments;
    for (string& value : values) arguments.push_back((u8*)value.data());
    vector<u8> shared(block.shared_bytes);
    vector<u64> frames(words * nx * ny * nz, ~0ull);
    vector<Thread> threads;
    for (u32 i = 0; i < nx * ny * nz; i++)
        threads.push_back({&block,
                           {i % nx, i / nx % ny, i / nx / ny},
                           i % 32,
                           READY,
                           0,
                           0,
                           0,
                           frames.data() + i * words});
    block.arguments = arguments.data();
    block.shared = shared.data();
    _mm_setcsr(_mm_getcsr() | 0x8040);  // CuPy compiles with -ftz=true: no subnormal floats
    auto& [x, y, z] = block.ctaid;
    for (z = 0; z < block.nctaid[2]; z++)
        for (y = 0; y < block.nctaid[1]; y++)
            for (x = 0; x < block.nctaid[0]; x++) {
                std::fill(shared.begin(), shared.end(), 0xff);
                run_block(kernel, threads);
            }
}

// ---- The runtime: errors and the device

const char* cudaGetErrorName(cudaError_t error) {
#define NAME(name) \
    case cudaError##name: return "cudaError" #name
    switch (error) {
        NAME(InvalidValue);
        NAME(MemoryAllocation);
        NAME(NoDevice);
        NAME(InvalidDevice);
        NAME(InvalidPtx);
        NAME(SymbolNotFound);
        NAME(IllegalAddress);
        NAME(IllegalInstruction);
        NAME(MisalignedAddress);
        NAME(LaunchFailure);
        NAME(IllegalState);
        NAME(NotSupported);
        NAME(CapturedEvent);
        NAME(StreamCaptureUnsupported);
        NAME(StreamCaptureInvalidated);
        NAME(StreamCaptureImplicit);
        default: return error ? "cudaErrorUnknown" : "cudaSuccess";
    }
}

const char* cudaGetErrorString(cudaError_t) { return "on the emulated device"; }
cudaError_t cudaGetLastError() { return sticky_error; }
cudaError_t cudaDriverGetVersion(int* version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}
cudaError_t cudaRuntimeGetVersion(int* version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}
cudaError_t cudaGetDeviceCount(int* count) {
    *count = 1;
    return cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) {
    *device = 0;
    return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) { return device ? cudaErrorInvalidDevice : cudaSuccess; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
    std::map<cudaDeviceAttr, int> known = {{cudaDevAttrComputeCapabilityMajor, arch / 10},
                                           {cudaDevAttrComputeCapabilityMinor, arch % 10},
                                           {cudaDevAttrMaxThreadsPerBlock, 1024},
                                           {cudaDevAttrMaxSharedMemoryPerBlock, MAX_SHARED_BYTES},
                                           {cudaDevAttrWarpSize, 32},
                                           {cudaDevAttrMultiProcessorCount, 1},
                                           {cudaDevAttrUnifiedAddressing, 1}};
    *value = known[attribute];
    return cudaSetDevice(device);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int device) {
    *card = {"Emulated device"};
    card->totalGlobalMem = capacity;
    card->major = arch / 10;
    card->minor = arch % 10;
    return cudaSetDevice(device);
}

cudaError_t cudaDeviceSynchronize() {
    LOCK_AND_CHECK;
    counters.waits++;
    return spoil_captures("waiting for the device in a capture", cudaErrorStreamCaptureUnsupported,
                          [](auto) { return true; });
}

// ---- Memory. No address is ever used twice, so a stale pointer always faults.

static void* map_pages(u64 address, size_t bytes, int access, int how = MAP_FIXED) {
    return mmap((void*)address, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | how,
                -1, 0);
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
    LOCK_AND_CHECK;
    RETURN_IF_FAILED(may_allocate());
    static u64 next = (u64)map_pages(BASE, 3 * SPAN, PROT_NONE, MAP_FIXED_NOREPLACE);
    static void* live_table =
        next == BASE ? map_pages(BASE + 2 * SPAN, SPAN / GRAIN, PROT_READ | PROT_WRITE) : 0;
    if (!live_table || next + bytes > BASE + SPAN)
        return refuse(cudaErrorUnknown, "no address space");
    if (bytes > capacity - counters.device_bytes) return cudaErrorMemoryAllocation;
    if (!bytes) {
        *pointer = nullptr;
        return cudaSuccess;
    }
    void* memory = map_pages(next + SPAN, bytes, PROT_READ | PROT_WRITE);
    if (!dry) memset(memory, 0xff, bytes);  // NaN as any float
    memset(&LIVE(next), 1, (bytes + GRAIN - 1) / GRAIN);
    allocations[next] = bytes;
    *pointer = (void*)next;
    next += (bytes / 4096 + 2) * 4096;  // leaves a gap, so that an overrun faults
    counters.allocations++;
    counters.device_bytes += bytes;
    counters.peak_device_bytes = std::max(counters.peak_device_bytes, counters.device_bytes);
    return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
    LOCK_AND_CHECK;
    RETURN_IF_FAILED(may_allocate());
    auto block = allocations.extract((u64)pointer);
    if (!block)
        return pointer ? refuse(cudaErrorInvalidValue, "freeing no allocation") : cudaSuccess;
    if (!capturing.empty()) report("during a capture", "cudaFree");
    memset(&LIVE(block.key()), 0, (block.mapped() + GRAIN - 1) / GRAIN);
    map_pages(block.key() + SPAN, block.mapped(), PROT_NONE);
    counters.device_bytes -= block.mapped();
    counters.waits++;  // a card finishes all its work before it frees
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
    LOCK_AND_CHECK;
    RETURN_IF_FAILED(may_allocate());
    if (posix_memalign(pointer, 4096, bytes)) return cudaErrorMemoryAllocation;
    pinned[(u64)*pointer] = bytes;
    counters.pinned_bytes += bytes;
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
    LOCK_AND_CHECK;
    RETURN_IF_FAILED(may_allocate());
    auto block = pinned.extract((u64)pointer);
    if (!block) return cudaErrorInvalidValue;
    free(pointer);
    counters.pinned_bytes -= block.mapped();
    counters.waits++;  // as for cudaFree
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    LOCK_AND_CHECK;
    *free = capacity - counters.device_bytes;
    *total = capacity;
    return cudaSuccess;
}

static bool on_device(const void* pointer) { return (u64)pointer - BASE < SPAN; }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
    LOCK_AND_CHECK;
    *found = {cudaMemoryTypeUnregistered, cudaInvalidDeviceId};
    if (inside(allocations, (u64)pointer, 1)) *found = {cudaMemoryTypeDevice, 0, (void*)pointer};
    if (inside(pinned, (u64)pointer, 1))
        *found = {cudaMemoryTypeHost, 0, (void*)pointer, (void*)pointer};
    return cudaSuccess;
}

static bool pageable(const void* pointer) {
    return !on_device(pointer) && !inside(pinned, (u64)pointer, 1);
}

// Even an "asynchronous" copy can hold the host up, unless its host memory is pinned.
static bool async_copy_waits(void* to, const void* from, size_t bytes) {
    const size_t largest_buffered_upload = 64 << 10;
    if (!on_device(to)) return pageable(to) || !on_device(from);
    return pageable(from) && bytes > largest_buffered_upload;
}

static cudaError_t enqueue_copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                                cudaStream_t stream) {
    if (!bytes) return cudaSuccess;
    auto direction = cudaMemcpyKind(2 * on_device(from) + on_device(to));
    if (kind != cudaMemcpyDefault && kind != direction)
        return refuse(cudaErrorInvalidValue, "a copy's direction does not match its pointers");
    if (capturing.count(stream) && !(on_device(from) && on_device(to)))
        report("recorded in a graph", "a copy that each replay repeats with the same host address");
    return enqueue(stream, "memcpy", [=] {
        memmove(on_device(to) ? contents(to, bytes) : to,
                on_device(from) ? contents(from, bytes) : from, bytes);
    });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    LOCK_AND_CHECK;
    RETURN_IF_FAILED(enqueue_copy(to, from, bytes, kind, stream));
    if (bytes && !capturing.count(stream) && async_copy_waits(to, from, bytes)) counters.waits++;
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
    return enqueue(stream, "memset", [=] { memset(contents(to, bytes), value, bytes); });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
    LOCK_AND_CHECK;
    RETURN_IF_FAILED(enqueue_copy(to, from, bytes, kind, nullptr));
    if (!on_device(from) || !on_device(to)) counters.waits++;
    return sticky_error;
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
    return cudaMemsetAsync(to, value, bytes, nullptr);
}

// ---- Streams, events and graphs

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
    *stream = new CUstream_st{flags};
    return sticky_error;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
    return cudaStreamCreateWithFlags(stream, flags);
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    LOCK_AND_CHECK;
    capturing.erase(stream);
    delete stream;
    return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    LOCK_AND_CHECK;
    counters.waits++;
    return may_wait(stream);
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
    LOCK_AND_CHECK;
    return may_wait(stream);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    LOCK_AND_CHECK;
    if (stream <= cudaStreamPerThread) return cudaErrorStreamCaptureUnsupported;
    if (!capturing.insert(stream).second) return cudaErrorIllegalState;
    *stream = {stream->flags, mode, false, new CUgraph_st};
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    LOCK_AND_CHECK;
    *status = cudaStreamCaptureStatusNone;
    if (capturing.count(stream))
        *status =
            stream->invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    return may_use(stream);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    LOCK_AND_CHECK;
    if (!capturing.erase(stream)) return cudaErrorIllegalState;
    if (stream->invalid) {
        delete stream->graph;
        *graph = nullptr;
        return cudaErrorStreamCaptureInvalidated;
    }
    counters.captures++;
    *graph = stream->graph;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* copy, cudaGraph_t graph, unsigned long long) {
    *copy = new CUgraphExec_st{*graph};
    return sticky_error;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    LOCK_AND_CHECK;
    RETURN_IF_FAILED(may_wait(stream));  // a graph's launch cannot be captured either
    for (const Work& work : graph->work) perform(work);
    counters.replays++;
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return sticky_error;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
    delete graph;
    return sticky_error;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
    *event = new CUevent_st{};
    return sticky_error;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return sticky_error;
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
    return event->captured ? cudaErrorCapturedEvent : sticky_error;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    LOCK_AND_CHECK;
    counters.waits++;
    return cudaEventQuery(event);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    LOCK_AND_CHECK;
    *event = {Clock::now(), capturing.count(stream) > 0};
    return may_use(stream);
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
    *ms = std::chrono::duration<float, std::milli>(end->time - start->time).count();
    return sticky_error;
}

// ---- The driver: modules and launches. Its error numbers are the runtime's.

CUresult cuGetErrorName(CUresult error, const char** text) {
    *text = cudaGetErrorName(cudaError_t(error));
    return CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult, const char** text) {
    *text = cudaGetErrorString({});
    return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
    *context = (CUcontext)&sticky_error;
    return CUDA_SUCCESS;
}
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    string ptx = (const char*)image;
    string home = getenv("CUDA_ON_CPU_HOME");
    if (ptx.find(".address_size") == ptx.npos) return refuse(CUDA_ERROR_INVALID_PTX, "not PTX");
    string stem = "/kernels/" + std::to_string(std::hash<string>()(ptx));
    string library = home + stem + ".so";
    if (access(library.c_str(), R_OK)) {
        string command = R"("$CUDA_ON_CPU_HOME"/bin/translate "$CUDA_ON_CPU_HOME")" + stem;
        if (FILE* translator = popen(command.c_str(), "w")) {
            fputs(ptx.c_str(), translator);
            pclose(translator);
        }
    }
    void* handle = dlopen(library.c_str(), RTLD_NOW);
    if (!handle) return refuse(CUDA_ERROR_INVALID_PTX, dlerror());
    std::lock_guard lock(mutex);
    counters.modules++;
    *module = (CUmodule)dlsym(handle, "kernels");
    return CUresult(sticky_error);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    for (auto kernel = (Kernel*)module; kernel->name; kernel++)
        if (!strcmp(kernel->name, name)) {
            *function = (CUfunction)kernel;
            return CUDA_SUCCESS;
        }
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x,
                        u32 block_y, u32 block_z, u32 dynamic_shared_bytes, CUstream stream,
                        void** arguments, void**) {
    const Kernel* kernel = (Kernel*)function;
    Block block = {{grid_x, grid_y, grid_z},
                   {block_x, block_y, block_z},
                   {},
                   kernel->shared_bytes + dynamic_shared_bytes};
    u64 threads = (u64)block_x * block_y * block_z;
    bool block_fits = threads && threads <= kernel->max_threads && block_z <= 64;
    bool grid_fits =
        grid_x && grid_y && grid_z && grid_x < 1u << 31 && grid_y < 1u << 16 && grid_z < 1u << 16;
    if (!block_fits || !grid_fits || block.shared_bytes > MAX_SHARED_BYTES)
        return refuse(CUDA_ERROR_INVALID_VALUE, "a launch outside the device's limits");
    vector<string> values;  // copied now, so a graph freezes them
    for (u32 i = 0; i < kernel->parameters; i++)
        values.emplace_back((char*)arguments[i], kernel->sizes[i]);
    return CUresult(enqueue(stream, kernel->name, [=] { run_grid(*kernel, block, values); }));
}
