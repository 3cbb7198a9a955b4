// One function, with unwind data, holds a row of entries. Their addresses are worked out and stored.
volatile int one = 1;
long units = 1, tens = 10;

#define SLOT(name) "adrp x0, _" #name "@PAGE\n ldr x0, [x0, _" #name "@PAGEOFF]\n ret\n"
__attribute__((naked)) static void slots(void) { __asm__(SLOT(units) SLOT(tens) SLOT(units)); }
char *volatile first = (char *)slots;

int main(void) { return ((long (*)(void))(first + 12 * one))() != 10 || ((long (*)(void))(first + 24))() != 1; }
