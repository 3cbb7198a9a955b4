// Equal constants. The program exits with 0 if each reads as it should, and named ones have addresses of their own.
const int named_a[4] = {1, 2, 3, 4}, named_b[4] = {1, 2, 3, 4};
const int *volatile named[] = {named_a, named_b};

// What starts a section takes no part in folding.
const char *volatile first = "first";
// These two go to __const, under the names that Rust gives to anonymous constants.
static const char whole[] __asm("l_anon.0") = "four, three, two, one, none";
static const char tail[] __asm("l_anon.1") = ", three, two, one, none";
const char *volatile strings[] = {"cannot open", "open", whole, tail};
// One past the end of a string that is folded, and far before it.
const char *volatile biased[] = {"open" + sizeof "open", "open" - 300};

static int differs(const char *one, const char *other, int size) {
  while (size--)
    if (*one++ != *other++) return 1;
  return 0;
}

int main(void) {
  int tails = differs(strings[0] + 7, strings[1], 5) || differs(strings[2] + 4, strings[3], 24);
  return tails || named[0] == named[1] || biased[0] - 5 != strings[1] || biased[1] + 300 != strings[1];
}
