// Inlining, optimised variables, a thread-local, a weak definition and several kinds of handler.
extern "C" int printf(const char *, ...);

struct Failure { int code; };
struct Other { int code; };

struct Guard {
    const char *name;
    ~Guard() { printf("leaving %s\n", name); }
};

thread_local int depth;
int totals[8];
int (*reporters[])(const char *, ...) = {printf, printf};

static inline int mix(int value, int round) {
    int doubled = value * 2 + totals[round & 7];
    if (doubled % 5 == 0) printf("five at %d\n", round);
    return doubled % 1000;
}

__attribute__((noinline, weak)) int risky(int value) {
    Guard guard{"risky"};
    if (++depth % 3 == 0) throw Failure{value};
    return mix(value, depth);
}

extern "C" {
// The first two catch alike, and the third differs only in the type that it catches.
__attribute__((noinline)) int first(int value) { try { return risky(value); } catch (Failure &) { return 1; } }
__attribute__((noinline)) int second(int value) { try { return risky(value); } catch (Failure &) { return 1; } }
__attribute__((noinline)) int third(int value) { try { return risky(value); } catch (Other &) { return 1; } }

__attribute__((noinline)) double weigh(double scale, int rounds) {
    double sum = 0;
    for (int round = 0; round < rounds; round++) {
        int value = first(round);
        totals[round & 7] += mix(value, round);
        sum += scale * value;
    }
    return sum;
}
}

int main(int count, char **) {
    Guard guard{"main"};
    try {
        reporters[count & 1]("%f %d\n", weigh(1.5, count + 6), first(1) + second(2) + third(3) + third(4) + third(5));
    } catch (...) {
        printf("caught\n");
    }
}
