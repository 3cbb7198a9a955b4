// A pointer to a table, less its first index, which happens to land in code.
// shrink-refuses: image-only
// refusal: code
static const int table[] = {11, 22, 33, 44};
const int *volatile biased = table - 2048;

int main(int argc, char **argv) { return biased[2048 + argc] != 22; }
