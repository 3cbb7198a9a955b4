/* Has wasmtime parse and compile a module, and prints the code that it made. Then it shows an error. */
#include <stdio.h>
#include <string.h>

struct bytes {
    size_t size;
    unsigned char *data;
};
void *wasm_config_new(void), *wasm_engine_new_with_config(void *config);
void wasmtime_config_parallel_compilation_set(void *config, _Bool);
void *wasmtime_config_target_set(void *config, const char *target);
void wasmtime_config_macos_use_mach_ports_set(void *config, _Bool);
void *wasmtime_wat2wasm(const char *text, size_t size, struct bytes *out);
void *wasmtime_module_new(void *engine, const unsigned char *wasm, size_t size, void **out);
void *wasmtime_module_serialize(void *module, struct bytes *out);
void wasmtime_error_message(void *error, struct bytes *out);

static const char source[] =
    "(module (memory 1) (table 1 funcref) (elem (i32.const 0) $fib)"
    " (func $fib (export \"fib\") (param i64) (result i64)"
    "  (if (result i64) (i64.lt_u (local.get 0) (i64.const 2)) (then (local.get 0)) (else (i64.add"
    "   (call $fib (i64.sub (local.get 0) (i64.const 1)))"
    "   (call_indirect (param i64) (result i64) (i64.div_s (local.get 0) (i64.const 3)) (i32.const 0))))))"
    " (func (export \"sum\") (param i32) (result f32) (local v128)"
    "  (loop (local.set 1 (f32x4.add (local.get 1) (v128.load (local.get 0))))"
    "   (br_if 0 (local.tee 0 (i32.sub (local.get 0) (i32.const 16)))))"
    "  (f32.sqrt (f32x4.extract_lane 2 (local.get 1)))))";

int main(void)
{
    struct bytes wasm, out;
    void *config = wasm_config_new(), *module;
    wasmtime_config_parallel_compilation_set(config, 0);
    wasmtime_config_macos_use_mach_ports_set(config, 0);
    wasmtime_config_target_set(config, "aarch64-apple-darwin"); /* asks nothing of the host */
    void *engine = wasm_engine_new_with_config(config);
    if (wasmtime_wat2wasm(source, strlen(source), &wasm) ||
        wasmtime_module_new(engine, wasm.data, wasm.size, &module) || wasmtime_module_serialize(module, &out))
        return 1;
    for (size_t i = 0; i < out.size; i++)
        printf("%02x", out.data[i]);
    wasmtime_error_message(wasmtime_wat2wasm(source, 100, &wasm), &out);
    printf("\n%.*s\n", (int)out.size, out.data);
    return 0;
}
