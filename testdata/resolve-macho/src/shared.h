#pragma once

struct Failure {
    int code;
};

// Both images define this weakly, and must agree on one copy.
template <class T> __attribute__((noinline)) T &counter() {
    static T count;
    return count;
}

extern thread_local int library_thread_local;
extern int library_array[4], library_initialized;
int *counter_in_library();
int *allocate_in_library();
void throw_from_library();
