// A method in each place that has a list: a class, its metaclass and a category of another image's class.
__attribute__((objc_root_class))
@interface Counter
@end

@implementation Counter
- (int)one { return 1; }
- (int)two { return 2; }
+ (int)three { return 3; }
@end

__attribute__((objc_root_class))
@interface Elsewhere
@end

@implementation Elsewhere (Counting)
- (int)four { return 4; }
@end
