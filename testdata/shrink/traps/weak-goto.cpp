// In a weak function, each label of a computed goto is a bind to the function plus an offset.
// flags: -fno-exceptions
// link: -fixup_chains
volatile int one = 1, ten = 10, hundred = 100;

template <int Start> __attribute__((noinline)) int run(const volatile char *code) {
  static const void *const labels[] = {&&units, &&tens, &&hundreds, &&done};
  int sum = Start;
  goto *labels[*code++];
units: sum += one; goto *labels[*code++];
tens: sum += ten; goto *labels[*code++];
hundreds: sum += hundred; goto *labels[*code++];
done: return sum;
}
template int run<0>(const volatile char *);
volatile char program[] = {2, 1, 1, 0, 3};

int main() { return run<0>(program) != 121; }
