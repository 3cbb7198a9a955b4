// Becomes the second of two archive members named part.o.
static int counter[8];

__attribute__((noinline)) static int helper(int x) { return counter[x & 3] ^= 9; }

int second(int x) {
    switch (x) {
    case 0: return helper(1);
    case 1: return helper(2) + 5;
    case 2: return counter[3] * 7;
    case 3: return helper(x) - counter[1];
    case 4: return 11;
    case 5: return helper(helper(0));
    default: return 0;
    }
}
