// A pointer to a table, less its first index, which lands before the image.
// shrink-refuses: image-only
// refusal: code
static const int table[] = {11, 22, 33, 44};
const int *volatile biased = table - 0x4e00;

int main(int argc, char **argv) { return biased[0x4e00 + argc] != 22; }
