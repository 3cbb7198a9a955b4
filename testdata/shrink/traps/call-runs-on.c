// A function ends in a call that returns, and goes on into the next, which has an equal.
volatile int count;
__attribute__((noinline, used)) void bump(void) { count++; }

__asm__(".text\n.p2align 2\n"
        "_twin: ldp x29, x30, [sp], #16\n mov w0, #7\n ret\n"
        "_head: stp x29, x30, [sp, #-16]!\n bl _bump\n"
        "_rest: ldp x29, x30, [sp], #16\n mov w0, #7\n ret\n"
        "_other: ldp x29, x30, [sp], #16\n mov w0, #8\n ret\n"
        "_import: stp x29, x30, [sp, #-16]!\n bl _getpid\n"
        "_import_rest: ldp x29, x30, [sp], #16\n mov w0, #7\n ret\n"
        "_last: ldp x29, x30, [sp], #16\n mov w0, #9\n ret\n");
int head(void), import(void);

int main(void) { return head() != 7 || import() != 7 || count != 1; }
