// A stack of its own on the calling OS thread. A switch takes a few nanoseconds and, as far as
// ThreadSanitizer knows, orders nothing.
#pragma once

#include <cstddef>

namespace halfops::host {

class Fiber {
 public:
  // The first Resume calls `body`, which must never return.
  explicit Fiber(void (*body)());
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Runs this fiber until it calls Yield.
  void Resume();
  static void Yield();

 private:
  static void Start();

  void (*body_)();
  char* stack_;
  void* context_[5] = {};  // For __builtin_setjmp.
  void* sanitizer_fiber_ = nullptr;
  bool started_ = false;
};

// What a fiber did before Release(x) happens before what any does after a later Acquire(x).
void Release(void* token);
void Acquire(void* token);

}  // namespace halfops::host
