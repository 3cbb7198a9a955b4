// Uses everything that a linker must arrange between two images. Prints "ok" if all of it works.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "shared.h"

#define CHECK(condition) ((condition) ? 0 : (printf("failed: %s\n", #condition), exit(1), 0))

static int allocations;
void *operator new(size_t size) {
    allocations++;
    return malloc(size);
}

thread_local char small = 3;
alignas(64) thread_local char aligned[64];
int *volatile into_library = &library_array[2];

__attribute__((used, section("__DATA,__registry"))) static const int registered[] = {10, 20};
extern const int registry_start[] __asm("section$start$__DATA$__registry");
extern const int registry_end[] __asm("section$end$__DATA$__registry");
extern "C" const uint32_t _mh_execute_header;

static volatile int order;
__attribute__((constructor)) static void first() { order = order * 10 + library_initialized; }
__attribute__((constructor)) static void second() { order = order * 10 + 2; }

static void *in_thread(void *) {
    CHECK(small == 3 && library_thread_local == 5 && aligned[0] == 0);
    return nullptr;
}

int main() {
    CHECK(order == 12);
    CHECK(*into_library == 3);
    CHECK(counter_in_library() == &counter<int>());
    CHECK(*allocate_in_library() == 7 && allocations == 1);
    CHECK(registry_end - registry_start == 2 && registry_start[1] == 20);
    CHECK(_mh_execute_header == 0xfeedfacf);

    char *volatile address = aligned;
    CHECK(uintptr_t(address) % 64 == 0);
    small = library_thread_local = aligned[0] = 9;
    pthread_t thread;
    pthread_create(&thread, nullptr, in_thread, nullptr);
    pthread_join(thread, nullptr);
    CHECK(small == 9 && library_thread_local == 9);

    try {
        throw_from_library();
    } catch (const Failure &failure) {
        CHECK(failure.code == 42);
        puts("ok");
    }
}
