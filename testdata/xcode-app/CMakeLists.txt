# Only Xcode can build this: see .github/workflows/macos.yml.
cmake_minimum_required(VERSION 3.21)
project(App Swift)
set(CMAKE_Swift_LANGUAGE_VERSION 5)

# Classes that are alike, so that there is more than a page to gain.
foreach(number RANGE 1 200)
  string(APPEND items "final class Item${number}: NSObject, Codable { @objc dynamic var size = ${number}; var name = \"item\" }\n")
endforeach()
file(WRITE "${CMAKE_BINARY_DIR}/Items.swift" "import Foundation\n${items}")

add_executable(App MACOSX_BUNDLE App.swift "${CMAKE_BINARY_DIR}/Items.swift")
set_target_properties(App PROPERTIES
  MACOSX_BUNDLE_GUI_IDENTIFIER org.example.app
  XCODE_ATTRIBUTE_CODE_SIGN_IDENTITY -
  XCODE_ATTRIBUTE_DEBUG_INFORMATION_FORMAT dwarf-with-dsym
  XCODE_ATTRIBUTE_DEPLOYMENT_POSTPROCESSING YES
  XCODE_ATTRIBUTE_ENABLE_HARDENED_RUNTIME YES
  XCODE_ATTRIBUTE_GCC_GENERATE_DEBUGGING_SYMBOLS YES
  XCODE_ATTRIBUTE_STRIP_INSTALLED_PRODUCT YES)
