// The vtable holds 32-bit distances to its functions, with no fixup.
// flags: -fno-rtti -fno-exceptions -fexperimental-relative-c++-abi-vtables
// shrink-refuses: image-only
// refusal: code
volatile int one = 1;
struct Shape { virtual int corners() const; virtual int sides() const; };
int Shape::corners() const { return one + 2; }
int Shape::sides() const { return one + 3; }
Shape shape;
Shape *volatile any = &shape;

int main() { return any->corners() != 3 || any->sides() != 4; }
