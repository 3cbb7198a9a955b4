"""What the check scripts and the benchmark share.

- `checks`: running commands and the product, and tallying cases.
- `toolchain`: compiling, linking and running arm64 macOS programs.
- `corpus`: the real programs and their workloads.
- `hazards`: the hazard cases, linked.
- `macho`: counts taken from an image's bytes, without the product's help.
"""
