// Functions that dyld or the kernel starts through no pointer. Each is followed by code that shrinks.
volatile int started;

__attribute__((constructor)) void by_offset(void) { started += 1; }
void by_routines(void) { started += 2; }
void by_thread(void) { started += 3; }
int last(void) { return started; }
