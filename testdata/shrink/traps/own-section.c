// A function in a section of its own, which ld64 lists as data. Only a pointer leads to it.
// shrink-refuses: map/ld64 image-only/ld64
// refusal: layout
volatile int one = 1;

__attribute__((noinline)) int helper(void) { return one + 2; }
__attribute__((section("__TEXT,__apart"))) static int apart(void) { return helper() * 2; }
int (*volatile pointer)(void) = apart;

int main(void) { return pointer() != 6; }
