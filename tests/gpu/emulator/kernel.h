// Put before each translated module. Every register is a u64 that holds raw bits.
#include "machine.h"

typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef __int128 s128;
typedef unsigned __int128 u128;
typedef _Float16 f16;
typedef float f32;
typedef double f64;

#define INLINE static inline __attribute__((always_inline))

// as_f32 reads bits as a float, and of_f32 gives a float's bits.
#define BIT_CASTS(F, U)                                                 \
    typedef union {                                                     \
        U bits;                                                         \
        F value;                                                        \
    } F##_union;                                                        \
    INLINE F as_##F(U bits) { return (F##_union){.bits = bits}.value; } \
    INLINE U of_##F(F value) { return (F##_union){.value = value}.bits; }
BIT_CASTS(f16, u16);
BIT_CASTS(f32, u32);
BIT_CASTS(f64, u64);

INLINE u64 aligned(u64 address, int size) {
    if (address % size) device_fault(MISALIGNED, address);
    return address;
}

// The in_* functions say where the host can reach an address in each of PTX's spaces.
INLINE u8* in_global(u64 address) {
    if (address - BASE >= SPAN || !LIVE(address)) return device_outside(address);
    return (u8*)(address + SPAN);
}

// Shared and local memory have host addresses. One near null is checked, so that it faults.
INLINE u8* in_generic(u64 address) {
    return address - BASE < SPAN || address < 1 << 20 ? in_global(address) : (u8*)address;
}

INLINE u8* in_shared(Block* block, u32 address) {
    if (address >= block->shared_bytes) device_fault(ILLEGAL_ADDRESS, address);
    return block->shared + address;
}

// x86's two bits for rounding: 0 to nearest, 1 down, 2 up, 3 towards zero.
INLINE void set_rounding(u32 mode) {
    __builtin_ia32_ldmxcsr((__builtin_ia32_stmxcsr() & ~0x6000u) | mode << 13);
}

// PTX's prmt: each four bits of `choices` pick one of the eight bytes, or its sign.
INLINE u32 permute(u32 a, u32 b, u32 choices) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, choices >>= 4) {
        u8 byte = ((u64)b << 32 | a) >> (choices & 7) * 8;
        result |= (u32)(u8)(choices & 8 ? (s8)byte >> 7 : byte) << 8 * i;
    }
    return result;
}

INLINE u64 low_bits(u32 count) { return count > 63 ? ~0ull : (1ull << count) - 1; }

// The lane that a shuffle reads, or -1 if it is out of range. `how` is the first letter of
// its mode: up, down, bfly or idx.
INLINE int source_lane(char how, int lane, u32 b, u32 c) {
    int fixed = c >> 8 & 31, first = lane & fixed, last = first | (c & 31 & ~fixed);
    b &= 31;
    int from = how == 'u'   ? lane - b
               : how == 'd' ? lane + b
               : how == 'b' ? lane ^ b
                            : first | (b & ~fixed);
    return (how == 'u' ? from >= last : from <= last) ? from : -1;
}

#define EACH_LANE(T)             \
    for (int l = 0; l < 32; l++) \
        if (T->mask >> l & 1)
