// The instructions of matrix units. Each lane puts its operands where the vendor says that they lie in the matrices:
// NVIDIA's PTX manual under "Matrix Fragments" and "ldmatrix", and AMD's matrix instruction calculator.

enum { WAVE = 32 };
#define LANE (threadIdx.x % WAVE)

static float A[16][16], B[16][16];

static float half_at(const float *words, int index) {
    half value;
    memcpy(&value, (const char *)words + index * sizeof value, sizeof value);
    return value;
}

static float product_at(int row, int column, int terms) {
    float sum = 0;
    for (int k = 0; k < terms; k++) sum += A[row][k] * B[k][column];
    return sum;
}

static uint __byte_perm(uint x, uint y, uint selector) {
    uint word = 0;
    for (int n = 0; n < 4; n++) word |= (((size_t)y << 32 | x) >> 8 * (selector >> 4 * n & 7) & 255) << 8 * n;
    return word;
}

static void ldmatrix(float *words, const float4 *row) {
    static const float4 *rows[WAVE];
    rows[LANE] = row;
    await_wave();
    for (int matrix = 0; matrix < 4; matrix++) memcpy(words + matrix, &rows[8 * matrix + LANE / 4]->x + LANE % 4, 4);
    await_wave();
}

template <int terms>
static void mma(float &c0, float &c1, float &c2, float &c3, const float *a, const float *b) {
    int group = LANE >> 2, pair = LANE % 4 * 2;
    for (int i = 0; i < terms / 2; i++) A[group + (i & 2 ? 8 : 0)][pair + (i & 1) + (i >= 4 ? 8 : 0)] = half_at(a, i);
    for (int i = 0; i < terms / 4; i++) B[pair + (i & 1) + (i >= 2 ? 8 : 0)][group] = half_at(b, i);
    await_wave();
    float *c[] = {&c0, &c1, &c2, &c3};
    for (int i = 0; i < 4; i++) *c[i] += product_at(group + (i >= 2 ? 8 : 0), pair + (i & 1), terms);
    await_wave();
}
static constexpr auto mma_m16n8k8 = mma<8>, mma_m16n8k16 = mma<16>;

// As in amdgpu.ll, the instruction's A is the second factor.
static void wmma_rdna3(float *d, const float *b, const float *a) {
    for (int k = 0; k < 16; k++) {  // the upper lanes must repeat the lower ones
        A[LANE % 16][k] = LANE < 16 || A[LANE % 16][k] == half_at(a, k) ? half_at(a, k) : NAN;
        B[k][LANE % 16] = LANE < 16 || B[k][LANE % 16] == half_at(b, k) ? half_at(b, k) : NAN;
    }
    await_wave();
    for (int i = 0; i < 8; i++) d[i] += product_at(2 * i + LANE / 16, LANE % 16, 16);
    await_wave();
}

static void wmma_rdna4(float *d, const float *b, const float *a) {
    for (int i = 0; i < 8; i++) {
        int k = i % 4 + LANE / 16 * 4 + i / 4 * 8;
        A[LANE % 16][k] = half_at(a, i), B[k][LANE % 16] = half_at(b, i);
    }
    await_wave();
    for (int i = 0; i < 8; i++) d[i] += product_at(i + LANE / 16 * 8, LANE % 16, 16);
    await_wave();
}
