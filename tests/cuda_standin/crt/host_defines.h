/* driver_types.h includes a compiler's header of this name, which torch's wheels do not bring. This is all it needs. */
#define __device_builtin__
#define __host__
#define __device__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
