// As in label-at-start.c, but the function has no frame and is weak, so chained fixups give its first label as a bind.
// link: -fixup_chains
#define WEAK
struct Machine;
__attribute__((weak)) void run(struct Machine *);
#include "label-at-start.c"
