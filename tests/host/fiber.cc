// ucontext starts a fiber. Later switches use the compiler's own setjmp and longjmp, which make no
// system call and which the sanitizers do not intercept.
#include "fiber.h"

#include <sanitizer/asan_interface.h>
#include <sanitizer/tsan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <new>

namespace halfops::host {
namespace {

constexpr bool kAsan = HALFOPS_SANITIZE_ADDRESS;
constexpr bool kTsan = HALFOPS_SANITIZE_THREAD;
constexpr size_t kStackBytes = size_t{256} << 10;
constexpr size_t kGuardBytes = size_t{64} << 10;

Fiber* running = nullptr;

// Where Yield goes back to.
struct {
  void* context[5];
  void* sanitizer_fiber;
  const void* stack;
  size_t stack_bytes;
} caller;

// The builtin may not share a function with its setjmp.
[[noreturn, gnu::noinline]] void Jump(void** context) { __builtin_longjmp(context, 1); }

// Apart from Resume, whose frame would otherwise hold a kilobyte of ucontext_t.
[[gnu::noinline]] void Enter(void (*start)(), char* stack) {
  // Stacks that all end at the same page offset would fight over a few cache sets.
  static size_t stagger = 0;
  stagger = (stagger + 448) % 16384;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = kStackBytes - stagger;
  context.uc_link = nullptr;
  makecontext(&context, start, 0);
  setcontext(&context);
}

void Arrive() {
  if constexpr (kAsan) __sanitizer_finish_switch_fiber(nullptr, &caller.stack, &caller.stack_bytes);
}

}  // namespace

Fiber::Fiber(void (*body)()) : body_(body) {
  void* pages = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  mprotect(pages, kGuardBytes, PROT_NONE);
  stack_ = static_cast<char*>(pages) + kGuardBytes;
  if constexpr (kTsan) sanitizer_fiber_ = __tsan_create_fiber(0);
}

Fiber::~Fiber() {
  if constexpr (kAsan) __asan_unpoison_memory_region(stack_, kStackBytes);
  if constexpr (kTsan) __tsan_destroy_fiber(sanitizer_fiber_);
  munmap(stack_ - kGuardBytes, kGuardBytes + kStackBytes);
}

void Fiber::Start() {
  Arrive();
  running->started_ = true;
  running->body_();
}

void Fiber::Resume() {
  running = this;
  if constexpr (kAsan) __sanitizer_start_switch_fiber(nullptr, stack_, kStackBytes);
  if constexpr (kTsan) {
    caller.sanitizer_fiber = __tsan_get_current_fiber();
    __tsan_switch_to_fiber(sanitizer_fiber_, __tsan_switch_to_fiber_no_sync);
  }
  if (__builtin_setjmp(caller.context) == 0) {
    if (started_) Jump(context_);
    Enter(Start, stack_);
  }
  if constexpr (kAsan) __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
}

void Fiber::Yield() {
  if constexpr (kAsan) __sanitizer_start_switch_fiber(nullptr, caller.stack, caller.stack_bytes);
  if constexpr (kTsan) {
    __tsan_switch_to_fiber(caller.sanitizer_fiber, __tsan_switch_to_fiber_no_sync);
  }
  if (__builtin_setjmp(running->context_) == 0) Jump(caller.context);
  Arrive();
}

void Release(void* token) {
  if constexpr (kTsan) __tsan_release(token);
}

void Acquire(void* token) {
  if constexpr (kTsan) __tsan_acquire(token);
}

}  // namespace halfops::host
