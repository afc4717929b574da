/* Hides AVX-512, VNNI and AMX from a program and its children, so that every engine takes its code for plain AVX2.
 *
 *   cc -shared -fPIC benchmarks/only_avx2.c -o only_avx2.so
 *   LD_PRELOAD=$PWD/only_avx2.so python benchmarks/peers.py resnet --precision int8
 *
 * It has Linux trap the CPUID instruction, which needs `cpuid_fault` in /proc/cpuinfo. All else runs at full speed.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int set_action(int number, const struct sigaction *action, struct sigaction *old) {
  return ((typeof(sigaction) *)dlsym(RTLD_NEXT, "sigaction"))(number, action, old);
}

static long allow_cpuid(int is_allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed); }

static void answer(int number, siginfo_t *cause, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  if (cause->si_code != SI_KERNEL || memcmp((void *)registers[REG_RIP], "\x0f\xa2", 2)) {
    set_action(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL); /* a real fault, which now recurs */
    return;
  }
  unsigned leaf = registers[REG_RAX], part = registers[REG_RCX], a, b, c, d;
  allow_cpuid(1);
  __cpuid_count(leaf, part, a, b, c, d);
  allow_cpuid(0);
  if (leaf == 7 && part == 0) b &= ~0xDC230000u, c &= ~0x00005842u, d &= ~0x03C0010Cu;
  if (leaf == 7 && part == 1) a = d = 0;
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

/* Python's and TVM's handlers of faults would take the place of this one. */
int sigaction(int number, const struct sigaction *action, struct sigaction *old) {
  return set_action(number, number == SIGSEGV ? NULL : action, old);
}

sighandler_t signal(int number, sighandler_t handler) {
  return number == SIGSEGV ? SIG_DFL : ((typeof(signal) *)dlsym(RTLD_NEXT, "signal"))(number, handler);
}

__attribute__((constructor)) static void start(void) {
  const struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
  if (set_action(SIGSEGV, &action, NULL) || allow_cpuid(0)) {
    perror("CPUID cannot be trapped");
    exit(1);
  }
}
