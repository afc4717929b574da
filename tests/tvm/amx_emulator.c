/* Runs AMX's instructions from the signal that they raise on a processor without them, by Intel's manual.
   What the real one would refuse is counted, and skipped. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

typedef struct { uint8_t palette, start_row, zeros[14]; uint16_t bytes[16]; uint8_t rows[16]; } Settings;
enum { NO_PREFIX = 0, F3 = 2, F2 = 3 };

static __thread Settings settings;
static __thread uint32_t tiles[8][16][16];
static struct sigaction before;
atomic_long products, faults, held;

static float half(uint32_t word, int upper) {
  union { uint32_t bits; float number; } value = {upper ? word & 0xFFFF0000 : word << 16};
  return value.bits & 0x7F800000 ? value.number : 0;
}

static int is_usable(int tile) { return settings.palette && tile < 8 && settings.rows[tile] && settings.bytes[tile] % 4 == 0; }

static int configure(const void *given) {
  held += !settings.palette;
  memcpy(&settings, given, sizeof settings), memset(tiles, 0, sizeof tiles);
  int is_right = settings.palette == 1 && !settings.start_row && !memcmp(settings.zeros, (char[14]){0}, 14);
  for (int tile = 0; tile < 16; tile++)
    is_right &= settings.bytes[tile] <= 64 * (tile < 8) && settings.rows[tile] <= 16 * (tile < 8) && !settings.bytes[tile] == !settings.rows[tile];
  return is_right;
}

static int multiply(int sums, int left, int right) {
  if (!is_usable(sums) || !is_usable(left) || !is_usable(right) || sums == left || sums == right || left == right) return 0;
  if (settings.rows[sums] != settings.rows[left] || settings.bytes[sums] != settings.bytes[right]) return 0;
  if (settings.bytes[left] != 4 * settings.rows[right]) return 0;
  for (int row = 0; row < settings.rows[sums]; row++)
    for (int column = 0; column < settings.bytes[sums] / 4; column++) {
      float total, parts[2] = {0, 0};
      for (int term = 0; term < 2 * settings.rows[right]; term++)
        parts[term % 2] += half(tiles[left][row][term / 2], term % 2) * half(tiles[right][term / 2][column], term % 2);
      memcpy(&total, &tiles[sums][row][column], 4);
      total += parts[0] + parts[1];
      memcpy(&tiles[sums][row][column], &total, 4);
    }
  return ++products > 0;
}

static int move(int tile, char *start, int64_t stride, int stores) {
  for (int row = 0; is_usable(tile) && row < settings.rows[tile]; row++, start += stride)
    memcpy(stores ? (void *)start : tiles[tile][row], stores ? (void *)tiles[tile][row] : start, settings.bytes[tile]);
  return is_usable(tile);
}

static void step(int signal, siginfo_t *about, void *context) {
  static const int numbered[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                 REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const uint8_t *code = (const uint8_t *)registers[REG_RIP], *next = code + 5;
  const int opcode = code[3], prefix = code[2] & 3, mode = code[4] >> 6, tile = code[4] >> 3 & 7, other = code[4] & 7;
  if (code[0] != 0xC4 || (code[1] & 31) != 2 || (opcode != 0x49 && opcode != 0x4B && opcode != 0x5C)) {
    sigaction(signal, &before, NULL);
    return;
  }
  int64_t start = 0, stride = 0;
  if (mode != 3) {
    const int scaled = other == 4 ? *next++ : 4 << 3 | other, index = (scaled >> 3 & 7) | (~code[1] >> 3 & 8);
    const int has_base = mode || (scaled & 7) != 5;
    if (has_base) start = registers[numbered[(scaled & 7) | (~code[1] >> 2 & 8)]];
    if (index != 4) stride = registers[numbered[index]] << (scaled >> 6);
    if (mode == 1) start += (int8_t)*next++;
    if (mode == 2 || !has_base) start += *(const int32_t *)next, next += 4;
  }
  int is_right = 0;
  if (opcode == 0x49 && prefix == NO_PREFIX && mode != 3) is_right = configure((char *)start + stride);
  if (opcode == 0x49 && prefix == NO_PREFIX && mode == 3) held -= settings.palette, settings.palette = 0, is_right = 1;
  if (opcode == 0x49 && prefix == F2) memset(tiles[tile], 0, sizeof *tiles), is_right = is_usable(tile);
  if (opcode == 0x4B && prefix >= F3) is_right = move(tile, (char *)start, stride, prefix == F3);
  if (opcode == 0x5C && prefix == F3) is_right = multiply(tile, other, ~code[2] >> 3 & 15);
  faults += !is_right;
  registers[REG_RIP] = (greg_t)next;
}

void begin(void) {
  products = faults = held = 0;
  sigaction(SIGILL, &(struct sigaction){.sa_sigaction = step, .sa_flags = SA_SIGINFO}, &before);
}

void end(void) { sigaction(SIGILL, &before, NULL); }
