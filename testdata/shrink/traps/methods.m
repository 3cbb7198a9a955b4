// Objective-C with relative method lists, run by the least runtime that can.
// flags: -Wno-objc-root-class
// link: -objc_relative_method_lists
#include <stdint.h>
#include <string.h>

struct method { int32_t name, types, code; };
struct methods { uint32_t form, count; struct method all[]; };
struct class { struct class *meta, *parent; void *cache[2]; struct { uint32_t sizes[4]; void *layout, *name; struct methods *methods; } *data; };
void *_objc_empty_cache;
volatile int one = 1;

@interface Shape
@end
@implementation Shape
+ (int)left { return one + 2; }
+ (int)right { return one + 2; }
+ (int)top { return one * 7; }
@end

static const void *follow(const int32_t *field) { return (const char *)field + *field; }

static const void *find(const struct class *class, const char *name) {
  const struct methods *methods = class->meta->data->methods;
  for (const struct method *method = methods->all; methods->form >> 31; method++)
    if (!strcmp(*(char **)follow(&method->name), name)) return follow(&method->code);
  return 0;
}

int send(const struct class *class, const char *name) __asm("_objc_msgSend");
int send(const struct class *class, const char *name) {
  int (*volatile code)(void) = find(class, name);
  return code();
}
extern const struct class shape __asm("_OBJC_CLASS_$_Shape");

int main(void) { return [Shape left] + [Shape right] + [Shape top] != 13 || find(&shape, "left") == find(&shape, "right"); }
