// Code that the compiler has outlined and merged already, with signed return addresses, a coroutine,
// a longjmp, a stack probe and a function that reads its return address.
// flags: -std=c++20 -Oz -mcpu=apple-a7 -mbranch-protection=standard -fstack-protector-all
// link: -lc++
#include <coroutine>
#include <setjmp.h>

#define APART __attribute__((noinline))
volatile int one = 1;
int counts[8];
jmp_buf back;

struct Counter {
  struct promise_type {
    int value;
    Counter get_return_object() { return {std::coroutine_handle<promise_type>::from_promise(*this)}; }
    std::suspend_always initial_suspend() { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    std::suspend_always yield_value(int next) { return value = next, std::suspend_always(); }
    void return_void() {}
    void unhandled_exception() { value = -1; }
  };
  std::coroutine_handle<promise_type> handle;
  int next() { return handle.resume(), handle.promise().value; }
};

APART void *caller() { return counts[6] = one, __builtin_return_address(0); }
struct Guard { int *count; ~Guard() { *count += one; } };

template <int N> APART int step(int x) {
  Guard guard{counts + N % 2};
  volatile char room[5000];
  room[x] = x * 7 + counts[3] * counts[4];
  if (caller() == caller()) counts[7]++;
  if (x == 3) throw N;
  if (x == 4) __builtin_trap();
  return room[x] + N;
}

template <int N> Counter count() {
  for (int x = 0;; x++) co_yield step<N>(x);
}

APART void leave(int x) { longjmp(back, x); }

int main() {
  Counter all[] = {count<0>(), count<1>(), count<2>(), count<3>()};
  int sum = 0;
  for (int round = 0; round < 4; round++)
    for (Counter &counter : all) sum += counter.next();
  if (sum != 98 || counts[0] != 8 || counts[1] != 8 || counts[7]) return 1;
  if (!setjmp(back)) leave(one);
}
