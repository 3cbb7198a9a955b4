// The program finds its own __eh_frame, which is written afresh and may start elsewhere.
// flags: -femit-dwarf-unwind=always
#include <mach-o/ldsyms.h>
#include <mach-o/loader.h>
#include <string.h>

extern const char frames_start __asm("section$start$__TEXT$__eh_frame");
extern const char frames_end __asm("section$end$__TEXT$__eh_frame");

__attribute__((naked, used)) void needs_dwarf() { __asm__(".cfi_def_cfa x9, 0\n ret"); }

int main() {
  auto *page_zero = (const segment_command_64 *)(&_mh_execute_header + 1);
  auto *section = (const section_64 *)(page_zero + 2);
  while (strcmp(section->sectname, "__eh_frame")) section++;
  const char *start = (const char *)&_mh_execute_header + section->offset;
  const char *volatile bounds[] = {&frames_start, &frames_end};
  return bounds[0] != start || bounds[1] != start + section->size;
}
