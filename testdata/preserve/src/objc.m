// Objective-C, whose selectors, strings and method lists a linker merges or rewrites.
__attribute__((objc_root_class))
@interface Counter {
    Class isa;
    int count;
}
+ (id)make;
- (int)add:(int)step;
- (id)name;
@end

@implementation Counter
+ (id)make { return self; }
- (int)add:(int)step { return count += step; }
- (id)name { return @"counter"; }
@end

@interface Counter (Twice)
- (int)addTwice:(int)step;
@end

@implementation Counter (Twice)
- (int)addTwice:(int)step { return [self add:step] + [self add:step]; }
@end

SEL selector(void) { return @selector(add:); }
id other_name(int wide) { return wide ? @"zähler" : @"counter"; }
int count_up(void) { return [[Counter make] addTwice:[[Counter make] name] != other_name(0)]; }
