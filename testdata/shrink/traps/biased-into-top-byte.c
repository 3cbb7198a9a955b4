// Pointers whose offsets carry into the top byte: two that are NaN-boxed, and one that leads below address 0.
// shrink-refuses: image-only
// refusal: code
#include <stdint.h>

#define BOX(pointer) ((uint64_t)(pointer) + 0xfffc000000000000)
#define UNBOX(value) ((void *)((value) & 0xffffffffffff))
#define BIAS 0x200000000

volatile int one = 1;
static const int table[] = {11, 22, 33, 44};
static int seven(void) { return 7 * one; }
volatile uint64_t boxed[] = {BOX(table), BOX(seven)};
const char *volatile biased = (const char *)table - BIAS;

int main(void) {
  int (*function)(void) = UNBOX(boxed[1]);
  return *(int *)UNBOX(boxed[0]) != 11 || function() != 7 || biased[BIAS + 4 * one] != 22;
}
