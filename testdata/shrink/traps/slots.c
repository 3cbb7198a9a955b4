// A row of slots that is indexed by arithmetic. Each is an atom, and two of them are equal.
__asm__(".text\n.p2align 2\n"
        "_slots: mov w0, #1\n ret\n"
        "_slot1: mov w0, #2\n ret\n"
        "_slot2: mov w0, #2\n ret\n"
        "_slot3: mov w0, #30\n ret\n"
        "_slot4: mov w0, #400\n ret\n");
extern char slots[];
volatile int count = 4;

int main(void) {
  int sum = 0;
  for (int i = 0; i < count; i++) sum += ((int (*)(void))(slots + 8 * i))();
  return sum != 35;
}
