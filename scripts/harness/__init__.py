"""What the check scripts and the benchmark share.

- `checks`: running commands and the product, and tallying cases.
- `toolchain`: compiling, linking and running arm64 macOS programs.
- `corpus`: the real programs and their workloads.
- `packages`: sources and tools from the registries.
- `suites`, `layouts`: other people's self-checking programs, and random ways to link them.
- `readers`: what other people's readers make of an image.
- `hazards`: the hazard cases, linked.
- `macho`: counts taken from an image's bytes, without the product's help.
"""
