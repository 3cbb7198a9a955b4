#include <stdio.h>

int callback(int);

int counter = 40;
__thread int library_tls = 10;
__attribute__((tls_model("local-dynamic"))) static __thread int local_tls = 49;
__attribute__((tls_model("initial-exec"))) static __thread int initial_tls = 49;

int add(int a, int b) { return counter++, a + b; }
int tail_call(int x) { return callback(x); }
int bump_tls(void) { return ++library_tls + ++local_tls + ++initial_tls; }
void *address_of_puts(void) { return puts; }
void *address_of_add(void) { return add; }

static int five(void) { return 5; }
static void *pick(void) { return five; }
int picked(void) __attribute__((ifunc("pick")));
