// What the device and a translated kernel agree on. Both C and C++ read it.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

// Device addresses are [BASE, BASE + SPAN), where the host can neither read nor write. Their
// contents lie SPAN higher. Above those is a byte for each GRAIN bytes: is it allocated?
#define BASE (1ull << 45)
#define SPAN (1ull << 40)
#define GRAIN 256
#define LIVE(address) ((u8*)(BASE + 2 * SPAN))[((address) - BASE) / GRAIN]

enum { ILLEGAL_ADDRESS = 700, ILLEGAL_INSTRUCTION = 715, MISALIGNED = 716, TRAPPED = 719 };
enum { READY, AT_WARP, AT_BARRIER, DONE };

typedef struct {
    u32 nctaid[3], ntid[3], ctaid[3];  // PTX's names for gridDim, blockDim and blockIdx
    u32 shared_bytes;
    u8 **arguments, *shared;
    u32 offers[32];  // what each lane brought to the warp operation that has just completed
} Block;

typedef struct {
    Block* block;
    u32 tid[3], lane;
    int state, resume;  // why it last returned, and where it goes on
    u32 mask, offer;    // the lanes that it waits for, and the value that it brings
    u64* frame;         // the registers and local memory of a kernel that waits
} Thread;

typedef struct {
    const char* name;
    int (*run)(Thread*);  // returns the thread's new state
    u32 frame_words, shared_bytes, max_threads, parameters;
    const u32* sizes;  // of each parameter
} Kernel;

#ifdef __cplusplus
extern "C" {
#endif
__attribute__((noreturn, cold)) void device_fault(int error, u64 address);
u8* device_outside(u64 address);  // pinned memory or a module's variable, or else a fault
#ifdef __cplusplus
}
#endif
