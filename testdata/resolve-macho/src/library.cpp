// The dylib that program.cpp loads.
#include "shared.h"

thread_local int library_thread_local = 5;
int library_array[4] = {1, 2, 3, 4};
int library_initialized;
__attribute__((constructor)) static void initialize() { library_initialized = 1; }

int *counter_in_library() { return &counter<int>(); }
int *allocate_in_library() { return new int(7); }
void throw_from_library() { throw Failure{42}; }
