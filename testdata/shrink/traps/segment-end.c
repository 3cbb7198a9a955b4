// The end of __TEXT is also the start of the next segment, so cutting the last page of the
// unwind tables must not come between them.
#include <mach-o/ldsyms.h>
#include <mach-o/loader.h>

extern char text_end __asm("segment$end$__TEXT");

// Leaves lld's __unwind_info, which has a page of padding, across a page boundary.
__attribute__((used, aligned(16384), section("__TEXT,__filler"))) static const char filler[13000] = {1};

int main(void) {
    const struct segment_command_64 *page_zero = (const void *)(&_mh_execute_header + 1);
    const struct segment_command_64 *text = (const void *)((const char *)page_zero + page_zero->cmdsize);
    volatile long size = &text_end - (const char *)&_mh_execute_header;
    return size > (long)text->vmsize;
}
