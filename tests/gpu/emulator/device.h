// What the emulated libraries share.
#pragma once
#include <cuda_runtime_api.h>

#include <functional>

#include "machine.h"

// Runs `work` now, or records it if the stream is capturing. It may call device_fault.
cudaError_t enqueue(cudaStream_t stream, const char* name, std::function<void()> work);

// Where the host can reach these bytes of device memory. A fault unless all are allocated.
void* contents(const void* address, size_t bytes);

void report(const char* what, const char* why);

// Says on stderr why a call fails, and returns the error.
template <typename Error>
Error refuse(Error error, const char* why) {
    report("refused", why);
    return error;
}
