// What only a Mac can run: AppKit, selectors, key-value observing and Foundation.
import AppKit

@main @MainActor final class App: NSObject, NSApplicationDelegate {
  static func main() {
    let delegate = App()
    NSApplication.shared.delegate = delegate
    withExtendedLifetime(delegate) { NSApplication.shared.run() }
  }

  func applicationDidFinishLaunching(_ notification: Notification) { perform(#selector(report), with: nil, afterDelay: 0) }

  @objc func report() {
    let item = Item7()
    let observation = item.observe(\.size) { item, _ in print("size", item.size) }
    item.setValue(42, forKey: "size")
    observation.invalidate()
    Task {
      print("decoded", try! JSONDecoder().decode(Item200.self, from: JSONEncoder().encode(item)).size)
      NSApplication.shared.terminate(nil)
    }
  }
}
