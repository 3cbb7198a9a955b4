// Runs with library.c, one built as ARM and the other as Thumb. Prints "ok" if all is as it should be.
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern char **environ;
extern int counter;
extern __thread int library_tls;
int add(int, int), tail_call(int), bump_tls(void), picked(void);
void *address_of_puts(void), *address_of_add(void);
__attribute__((weak)) void absent(void);

__thread int program_tls __attribute__((aligned(32))) = 7;
__thread int zeroed_tls[100];
int common;
int (*table[])(int, int) = {add};
static int order;

__attribute__((constructor)) static void third(void) { order = order * 10 + 3; }
__attribute__((constructor(300))) static void second(void) { order = order * 10 + 2; }
__attribute__((constructor(200))) static void first(void) { order = order * 10 + 1; }

int callback(int x) { return x + program_tls; }

#define CHECK(condition) if (!(condition)) return printf("failed: %s\n", #condition), 1

int main(void) {
  absent();
  CHECK(!absent);
  CHECK(order == 123);
  CHECK(add(2, 3) == 5 && table[0](4, 5) == 9 && counter == 42);
  CHECK(tail_call(1) == 8);
  CHECK(bump_tls() == 111 && library_tls == 11 && zeroed_tls[99] == 0 && common == 0);
  CHECK(address_of_puts() == (void *)puts && address_of_add() == (void *)add);
  CHECK(picked() == 5);
  CHECK(setenv("RESOLVED", "1", 1) == 0 && environ[0] && strcmp(getenv("RESOLVED"), "1") == 0);
  CHECK(strtol("99999999999999999999", 0, 10) && errno == ERANGE);
  return fputs("ok\n", stdout) < 0;
}
