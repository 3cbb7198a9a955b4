// The hash before `second` reads as `udf`, with which a function may well end. Only the check at the call gives it away.
// flags: -fsanitize=kcfi
// shrink-refuses: image-only
// refusal: needs-objects
struct t34157;
volatile int sum;

__attribute__((noinline)) void first(int x) { sum = sum * 3 + x; }
__attribute__((noinline)) static int second(struct t34157 *unused) { return first(1), 3; }
int (*volatile pointer)(struct t34157 *) = second;

int main(void) { return pointer(0) != 3; }
