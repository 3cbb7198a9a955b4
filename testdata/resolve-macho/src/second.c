int weak_then_strong = 2, tentative_then_real = 2;
__attribute__((weak)) int weak_twice = 2, hidden_then_visible = 2;
_Alignas(64) char tentative_twice[4096];

__attribute__((weak)) int weak_function(void) { return 2; }
const char *second_text(void) { return "the same text"; }
