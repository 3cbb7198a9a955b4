// With second.c and member.c: each way that two definitions of a name can meet.
__attribute__((weak)) int weak_then_strong = 1, weak_twice = 1;
__attribute__((weak, visibility("hidden"))) int hidden_then_visible = 1;
__attribute__((visibility("hidden"))) volatile int hidden = 1;
int tentative_then_real;
char tentative_twice[4];
int replaceable = 1;
extern int optional __attribute__((weak_import));
int from_member(void), imported_function(void);

__attribute__((weak, noinline)) int weak_function(void) { return 1; }
__attribute__((noinline)) int unused(void) { return imported_function() + 1; }
__attribute__((constructor)) static void initialize(void) { hidden++; }
const char *first_text(void) { return "the same text"; }

int main(void) {
    return weak_then_strong + weak_twice + hidden_then_visible + tentative_then_real + tentative_twice[0] +
           weak_function() + from_member() + (&optional ? optional : 0);
}
