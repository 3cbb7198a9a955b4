// What the runtime and the standard library rely on: constants that overlap, and functions that are equal but distinct.

// A long literal is held as its address less 32, with a tag. Each of these ends or repeats another.
let whole = "a literal that is long enough to lie outside its string"
let tail = "long enough to lie outside its string"
let parted = "a literal with a zero\0 in the middle of its bytes"
let head = "a literal with a zero"
let lines = ["the first of several static lines", "first of several static lines", "of several static lines", "é, which is not ASCII at all"]
struct Entry { let key: StaticString, text: String, weight: Int }
let entries = [Entry(key: "static lines", text: "enough to lie outside its string", weight: 1), Entry(key: "lines", text: "", weight: 2)]
@inline(never) func pick(_ n: Int) -> String {
  switch n {
  case 0: return "to lie outside its string"
  case 1: return "that is long enough to lie outside its string"
  case 2: return "in the middle of its bytes"
  case 3: return "a literal with a zero\0"
  default: return #function + " of several static lines"
  }
}
@inline(never) @_optimize(none) func opaque<T>(_ x: T) -> T { x }

// Equal code with witness tables, metadata and key paths of its own.
protocol Sized { init(); var size: Int { get set }; func grown() async -> Int }
struct One: Sized { var name = "one", size = 1; func grown() async -> Int { await Task.yield(); return size &* 7 &+ name.count } }
struct Two: Sized { var name = "two", size = 2; func grown() async -> Int { await Task.yield(); return size &* 7 &+ name.count } }
class Box { var a = 1; var b: Int { a &* 5 &+ 3 }; var c: Int { a &* 5 &+ 3 } }
final class Lid: Box { override var c: Int { a &* 5 &+ 3 } }
extension Int { var left: Int { self &* 9 &+ 2 }; var right: Int { self &* 9 &+ 2 } }

// The runtime tells a replaced function by comparing its address with the one in its link entry.
dynamic func kept(_ n: Int) -> Int { n &* 11 &+ 5 }
dynamic func replaced(_ n: Int) -> Int { n &* 11 &+ 5 }
@_dynamicReplacement(for: replaced(_:)) func replacement(_ n: Int) -> Int { -replaced(n) }

@main enum Program {
  static func main() async {
    let texts = opaque([whole, tail, parted, head] + lines + entries.map(\.text) + (0...4).map(pick))
    for text in texts { print(text.debugDescription, text.utf8.count, text.withCString { String(cString: $0).count }) }
    print(Set(texts).count, opaque(entries).map { "\($0.key) \($0.weight)" }, opaque(whole).hasSuffix(tail))

    for kind in opaque([One.self, Two.self] as [any Sized.Type]) { print(kind, await kind.init().grown(), kind.init()) }
    let paths: [AnyKeyPath] = opaque([\Box.b, \Box.c, \Lid.c, \Int.left, \Int.right, \Int.left, \One.size, \Two.size])
    print(paths.map { paths.firstIndex(of: $0)! }, opaque(Lid() as Box)[keyPath: opaque(\Box.c)], 3[keyPath: opaque(\Int.right)])
    print(kept(2), replaced(2))
  }
}
