// Takes the place of TVM's preamble, whose headers do not come with NVRTC.
typedef unsigned int uint;
typedef unsigned short ushort;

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

// The instructions for matrix units, with their operands in the order of the PTX manual. A factor's floats hold two
// halves each.
#define WORD(x) "r"(__float_as_uint(x))

__device__ inline void ldmatrix(float* words, const float4* row) {
  uint address;
  asm("{ .reg .u64 near; cvta.to.shared.u64 near, %1; cvt.u32.u64 %0, near; }" : "=r"(address) : "l"(row));
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=f"(words[0]), "=f"(words[1]), "=f"(words[2]), "=f"(words[3]) : "r"(address) : "memory");
}

__device__ inline void mma_m16n8k8(float& c0, float& c1, float& c2, float& c3, const float* a, const float* b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : WORD(a[0]), WORD(a[1]), WORD(b[0]));
}

__device__ inline void mma_m16n8k16(float& c0, float& c1, float& c2, float& c3, const float* a, const float* b) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
               : WORD(a[0]), WORD(a[1]), WORD(a[2]), WORD(a[3]), WORD(b[0]), WORD(b[1]));
}

// The rest is plain C++.

__device__ inline uint lower_halves(uint first, uint second) { return __byte_perm(first, second, 0x5410); }
__device__ inline uint upper_halves(uint first, uint second) { return __byte_perm(first, second, 0x7632); }

// matrix_units.py says which lane holds what.
__device__ inline void mma_turing(float* sums, const float* left, const float* right) {
  for (int k = 0; k < 2; k++)
    for (int n = 0; n < 4; n += 2)
      mma_m16n8k8(sums[n], sums[n + 1], sums[n + 4], sums[n + 5], left + 2 * k, right + n + k);
}

__device__ inline void mma_ampere(float* sums, const float* left, const float* right) {
  for (int n = 0; n < 4; n += 2) mma_m16n8k16(sums[n], sums[n + 1], sums[n + 4], sums[n + 5], left, right + n);
}

