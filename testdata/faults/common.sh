# Sourced by each case, which then runs in a scratch folder that holds fill.o.
# shellcheck shell=bash
set -euo pipefail
faults=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
scripts=$faults/../../scripts
macho_opt=$(realpath "${MACHO_OPT:-target/release/macho-opt}")
# shellcheck source=../../scripts/macho-run/toolchain.sh
source "$scripts/macho-run/toolchain.sh"
use_darwin_toolchain
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

fail() { echo "$*"; exit 1; }
cc() { "${darwin_cc[@]}" -O2 -w "$@"; }
# lld OUT ARGUMENT..., ld64 OUT ARGUMENT...: link without hints, and leave OUT.map.
lld() { "${darwin_ld[@]}" -ignore_optimization_hints -o "$1" -map "$1.map" "${@:2}"; }
ld64() { "$(apple_linker)" "${darwin_ld[@]:1}" -w -adhoc_codesign -ignore_optimization_hints -o "$1" -map "$1.map" "${@:2}"; }
behaviour() { "$scripts/macho-run/macho-run" "$1" 2>&1 && echo "status 0" || echo "status $?"; }
size_of() { stat -c%s "$1"; }

# shrinks IMAGE FLAG...: ./out is smaller, and behaves as IMAGE does.
shrinks() {
  "$macho_opt" shrink "$@" --no-dsym -o out >/dev/null || fail "shrink exits $?"
  [[ $(behaviour ./out) == "$(behaviour "./$1")" ]] || fail "WRONG RESULT: $(behaviour ./out | tail -1)"
  (($(size_of out) < $(size_of "$1"))) || fail "nothing saved"
}

refused() { "$macho_opt" shrink "$@" --no-dsym --dry-run &>/dev/null && return 1; (($? == 2)); }
shrinks_or_is_refused() { refused "$@" || shrinks "$@"; }

# A compiler driver that links, for `macho-opt link`.
mkdir -p sdk/usr/lib bin
for name in System c m; do ln -s "$zig/libc/darwin/libSystem.tbd" "sdk/usr/lib/lib$name.tbd"; done
ln -s "$zig/libc/include/any-darwin-any" sdk/usr/include
ln -s "$(type -P dsymutil-22)" bin/dsymutil
export PATH=$scratch/bin:$PATH SDKROOT=$scratch/sdk
# shellcheck disable=SC2034  # The cases use it.
driver=(clang-22 -target arm64-apple-macos11 -isysroot "$SDKROOT" -fuse-ld=lld -Wno-unused-command-line-argument)

# Ordinary code with more than a page to gain.
{
  echo 'int puts(const char *);'
  for i in {1..700}; do echo "int f$i(int x) { if (x) { puts(\"a\"); puts(\"b\"); puts(\"c\"); } return x + $((i % 300)); }"; done
} >fill.c
cc -c fill.c
