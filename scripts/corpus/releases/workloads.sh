# Fixed work for the released binaries that can be run. ../workload sources this as $MORE_WORKLOADS.
# shellcheck shell=bash disable=SC2016,SC2154

workload_ast-grep() {
  cp -r "$python_lib"/{argparse.py,json} "$zig/libcxxabi/src/cxa_exception.cpp" .
  program run -j1 -l python -p 'raise $E($$$ARGS)' -r 'fail($E, $$$ARGS)' argparse.py
  program run -j1 -l cpp -p 'if ($A) return $B;' --json cxa_exception.cpp
  program run -j1 -l python -p 'def $F($$$): $$$' json/decoder.py
}

workload_clang-tidy() {
  cat >a.cpp <<'END'
template <class T> struct Box { T value; Box(T v) : value(v) {} virtual T get() { return value; } };
int divide(int *p, int n) { if (!p) return *p; int a[3]; for (int i = 0; i < 3; i++) a[i] = i / n; return a[0]; }
int main() { int *p = new int(1); delete p; return Box<int>(*p).get() + divide(0, 0); }
END
  program -checks='*' a.cpp -- -std=c++20 -target arm64-apple-macos14
}

workload_cmake() {
  cat >a.cmake <<'END'
foreach(i RANGE 200)
  math(EXPR square "${i} * ${i} % 97")
  string(SHA256 hash "${square}")
  string(REGEX REPLACE "[a-f]+" "-" digits "${hash}")
  list(APPEND all "${digits}")
endforeach()
list(SORT all COMPARE NATURAL)
list(REMOVE_DUPLICATES all)
string(JSON document SET "{}" "list" "[1, 2.5, {\"a\": null}]")
message("${all} ${document}")
END
  program -P a.cmake
  program --help-command string
}

workload_maturin() {
  program new --bindings pyo3 --help
  program completions bash
  program build --no-such-flag
}

workload_openssl() {
  local name key=000102030405060708090a0b0c0d0e0f000102030405060708090a0b0c0d0e1f
  export OPENSSL_CONF=/dev/null
  cp "$python_lib/argparse.py" text
  for name in md5 sha1 sha256 sha512 sha3-256 sm3 blake2b512; do program dgst "-$name" text; done
  for name in aes-256-cbc aes-256-ctr chacha20 camellia-256-cbc; do
    program enc "-$name" -K "$key" -iv "${key:0:32}" -in text -a
  done
  program mac -macopt "hexkey:$key" -in text Poly1305
  program mac -cipher aes-256-gcm -macopt "hexkey:$key" -macopt "hexiv:${key:0:24}" -in text GMAC
  for name in "RSA -pkeyopt rsa_keygen_bits:1024" "EC -pkeyopt group:P-256" "EC -pkeyopt group:P-384" ED25519; do
    # shellcheck disable=SC2086
    program genpkey -quiet -algorithm $name -out key
    program pkeyutl -sign -rawin -inkey key -in text -out signature
    program pkeyutl -verify -rawin -inkey key -in text -sigfile signature
  done
}

workload_ty() {
  cp -r "$python_lib"/{argparse.py,tomllib} .
  TY_MAX_PARALLELISM=1 RAYON_NUM_THREADS=1 program check --python-version 3.11 --exit-zero --no-progress .
}

workload_typos() {
  cp "$python_lib"/{argparse.py,typing.py,smtplib.py,pydoc.py} .
  program --threads 1 --sort --format long .
  program --threads 1 --sort --words typing.py
}

workload_z3() {
  cat >a.smt2 <<'END'
(declare-const a (_ BitVec 16)) (declare-const b (_ BitVec 16)) (declare-const x Real) (declare-const s String)
(push) (assert (and (= (bvmul a b) #x7a69) (bvult #x0001 a) (bvult a b) (bvult b #x0fff))) (check-sat) (get-model) (pop)
(push) (assert (and (= (* x x) 2.0) (> x 0.0))) (check-sat) (get-value (x)) (pop)
(push) (assert (and (str.in_re s (re.+ (str.to_re "ab"))) (= (str.len s) 6))) (check-sat) (get-value (s)) (pop)
(assert (forall ((i Int)) (exists ((j Int)) (= i (* 2 j))))) (check-sat)
END
  program a.smt2
  program -p
}

workload_zizmor() {
  cat >a.yml <<'END'
on: pull_request_target
jobs:
  greet:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: echo "${{ github.event.pull_request.title }}" >>"$GITHUB_ENV"
END
  program --offline --quiet --no-exit-codes --persona auditor a.yml
}

# These two are libraries, and the program is the driver of the same name.
workload_openblas() { OPENBLAS_NUM_THREADS=1 program; }
workload_wasmtime() { program; }
