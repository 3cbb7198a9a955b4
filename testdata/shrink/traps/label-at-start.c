// The first label of a computed goto is its function's first instruction, and the caller adds a distance to it.
// Only the path that makes a call has a frame.
int puts(const char *);
struct Labels { void *base; int distances[3]; };
struct Machine { void *volatile next; const struct Labels *labels; int sets_both; const char *first, *second; };

__attribute__((noinline)) void run(struct Machine *machine) {
  static const struct Labels labels = {&&base, {0, &&set_first - &&base, &&set_second - &&base}};
base:
  if (!machine->next) {
    machine->labels = &labels;
#ifndef WEAK
    puts("ready");
#endif
    machine->sets_both = 0;
    return;
  }
  if (machine->sets_both) goto set_first;
  goto *machine->next;
set_first: machine->first = "1";
set_second: machine->second = "2";
}

int main(void) {
  struct Machine machine = {.first = "-", .second = "-"};
  run(&machine);
  volatile int operation = 2;
  machine.next = (char *)machine.labels->base + machine.labels->distances[operation];
  run(&machine);
  return *machine.first != '-' || *machine.second != '2';
}
