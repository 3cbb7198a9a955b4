// Functions that are copied as templates, through pointers that no analysis follows. Two are equal,
// and all repeat a sequence.
#include <string.h>
#include <sys/mman.h>

#define STEPS "eor x0, x0, x0, lsr #3\n add x0, x0, x0, lsl #2\n ror x0, x0, #7\n add x0, x0, #9\n rbit x0, x0\n"
#define TEMPLATE(name, first) __attribute__((naked)) static void name(void) { __asm__(first "\n" STEPS "ret"); }
TEMPLATE(one, "add x0, x0, #1") TEMPLATE(same, "add x0, x0, #1") TEMPLATE(two, "add x0, x0, #2")
TEMPLATE(three, "add x0, x0, #3")
void (*volatile templates[])(void) = {one, same, two, three};

int main(void) {
  for (int i = 0; i < 4; i++) {
    char *page = mmap(0, 16384, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    memcpy(page, templates[i], 28);
    mprotect(page, 16384, PROT_READ | PROT_EXEC);
    if (((long (*)(long))page)(5) != ((long (*)(long))templates[i])(5)) return 1;
  }
}
