// Compiled twice with two NAMEs, so that each weak function loses once, and its exception table with it.
extern char text_end[] __asm("segment$end$__TEXT");

template <class T> struct Sum {
    virtual ~Sum() {}
    virtual T add(T step) {
        static T total = checked(step);
        return total += step;
    }
    static T checked(T value) { return value > 3 ? throw value : value; }
};

extern "C" long NAME(int step) {
    try {
        return (new Sum<int>)->add(step) + (long)text_end;
    } catch (int thrown) {
        return thrown;
    }
}
