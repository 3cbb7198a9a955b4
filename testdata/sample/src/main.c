// Prints the commonest words of its arguments, or of a text of its own.
#include <stdio.h>
#include <string.h>

#include "words.h"

static const char sample[] =
    "A compiler builds an address in 2 steps: the page, and then the offset in the page.\n"
    "The linker knows the address. If the address is near, 1 step is enough!\n"
    "Is the \"page\" needed later (by a load, say)? Then the step stays.\n";

int main(int argc, char **argv) {
  if (argc > 1 && argv[1][0] == '-') {
    fputs("usage: sample [TEXT...]\n", stderr);
    return 2;
  }
  if (argc == 1) {
    least_count = 2;
    count_words(sample);
  }
  for (int i = 1; i < argc; i++) count_words(argv[i]);
  sort_words();
  int rows = report(10);
  printf("%d of %d words shown, reading ease %.1f\n", rows, word_count, reading_ease());
  printf("%ld letters, %ld sentences, %ld clauses\n", totals.letters, totals.sentences, totals.clauses);
  printf("checksum %08x\n", checksum(&totals, sizeof totals) ^ checksum(words[0].text, strlen(words[0].text)));
  return 0;
}
