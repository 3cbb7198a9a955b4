# Runs the conformance checks on Apple silicon, where each program passes `codesign --verify` and
# then runs natively; and shrinks an app as the real Xcode builds it.
# This workflow has not been run yet, and neither have the scripts' Mac paths.
name: macOS

on: workflow_dispatch

permissions:
  contents: read

jobs:
  conformance:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: cargo test --locked
      # macOS has bash 3.2 and BSD tools; the scripts need those that this installs.
      - run: scripts/install-toolchain >> "$GITHUB_PATH"
      - run: scripts/conformance

  xcode:
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: cargo install --locked --path .
      - name: Build and sign the app, without the .xcconfig and with it
        run: |
          for build in plain small; do cmake -G Xcode -S testdata/xcode-app -B $build; done
          xcodebuild -project plain/App.xcodeproj -target App -configuration Release
          xcodebuild -project small/App.xcodeproj -target App -configuration Release -xcconfig docs/macho-opt.xcconfig
      - name: It is smaller, sealed, and holds no more files
        run: |
          image=Release/App.app/Contents/MacOS/App
          test "$(stat -f%z small/$image)" -lt "$(stat -f%z plain/$image)"
          codesign --verify --strict small/Release/App.app
          diff <(cd plain/Release && find App.app | sort) <(cd small/Release && find App.app | sort)
      - name: It launches
        timeout-minutes: 2
        run: |
          open -W --stdout "$PWD/printed" small/Release/App.app
          diff printed <(printf 'size 42\ndecoded 42\n')
      - name: It symbolicates from the dSYM that Xcode made
        run: |
          dwarf=small/Release/App.app.dSYM/Contents/Resources/DWARF/App
          test "$(dwarfdump --uuid $dwarf | cut -d' ' -f2)" = "$(dwarfdump --uuid small/Release/App.app/Contents/MacOS/App | cut -d' ' -f2)"
          atos -o $dwarf "0x$(nm $dwarf | awk '$3 ~ /6reportyyF$/ { print $1; exit }')" | grep App.swift
