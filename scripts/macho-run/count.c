// A qemu plugin that counts the instructions executed in the main image, and appends the count to
// the file that INSTRUCTION_COUNTS names. Distributions ship no header for plugins, so the few
// declarations that it needs are here. It is for programs that do their work on one thread at a time.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

struct block;
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*)(uint64_t, struct block *));
void qemu_plugin_register_vcpu_tb_exec_cb(struct block *, void (*)(unsigned, void *), int flags, void *);
void qemu_plugin_register_atexit_cb(uint64_t id, void (*)(uint64_t, void *), void *);
size_t qemu_plugin_tb_n_insns(const struct block *);
uint64_t qemu_plugin_tb_vaddr(const struct block *);

int qemu_plugin_version = PLUGIN_VERSION;
static uint64_t executed;

static void on_execute(unsigned cpu, void *length) { executed += (uintptr_t)length; }

static void on_translate(uint64_t id, struct block *block) {
  // An executable is linked at 4 GiB, and the loader slides it by little.
  if (qemu_plugin_tb_vaddr(block) >> 28 == 0x10)
    qemu_plugin_register_vcpu_tb_exec_cb(block, on_execute, 0, (void *)qemu_plugin_tb_n_insns(block));
}

static void on_end(uint64_t id, void *unused) {
  FILE *file = fopen(getenv("INSTRUCTION_COUNTS"), "a");
  fprintf(file, "%llu\n", (unsigned long long)executed);
  fclose(file);
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
  qemu_plugin_register_vcpu_tb_trans_cb(id, on_translate);
  qemu_plugin_register_atexit_cb(id, on_end, NULL);
  return 0;
}
