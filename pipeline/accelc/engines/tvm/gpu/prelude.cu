// Takes the place of TVM's preamble, whose headers do not come with NVRTC.
typedef unsigned int uint;

struct half {
  unsigned short bits;
  half() = default;
  __device__ half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ operator float() const { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
};
struct __align__(8) half4 { half x, y, z, w; };
__device__ inline half __float2half_rn(float x) { return x; }
__device__ inline half4 make_half4(half x, half y, half z, half w) { return {x, y, z, w}; }

#define CUDART_INF_F __int_as_float(0x7f800000)
#define CUDART_NAN_F __int_as_float(0x7fffffff)
