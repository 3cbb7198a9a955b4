# Runs the conformance checks on Apple silicon, where each program passes `codesign --verify` and
# then runs natively. This workflow has not been run yet, and neither have the scripts' Mac paths.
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
