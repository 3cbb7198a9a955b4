// Refers to one of everything that a linker treats in a way of its own.
extern int puts(const char *);
extern int first(int), second(int), twin_a(int), twin_b(int), table_call(int);
extern const char *greeting(void);
extern char text_start[] __asm("section$start$__TEXT$__text");
extern char __dso_handle;

int tentative;
__thread int per_thread = 3;
__attribute__((weak)) int replaceable = 5;
int (*imported)(const char *) = puts;
const char *messages[] = {"hello", "", "lo"};

__attribute__((weak, noinline)) int shared(int x) { return x * 3 + replaceable; }
__attribute__((constructor)) static void prepare(void) { tentative = puts(messages[1]) < 0; }
int unused(int x) { return puts("never printed") + x; }

int main(int argc, char **argv) {
    volatile double scale = 1.2345678912345;
    puts("hello");
    puts("lo");
    puts(greeting());
    imported(messages[argc & 1]);
    per_thread += first(argc) + second(argc) + shared(argc) + twin_a(argc) + twin_b(argc) + table_call(argc & 1);
    return tentative + (per_thread * scale < 1) + (text_start < &__dso_handle) + !argv;
}
