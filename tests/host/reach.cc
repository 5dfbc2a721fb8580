#include "reach.h"

#include <dlfcn.h>

#include <cstdint>
#include <set>
#include <span>

// The compiler lists every HALFOPS_KERNEL in this section, and the linker names its ends.
extern const void* const kFirstKernel[] asm("__start___patchable_function_entries");
extern const void* const kEndOfKernels[] asm("__stop___patchable_function_entries");

namespace halfops::host {
namespace {

std::set<const void*> launched;

}  // namespace

void RecordLaunch(const void* kernel) { launched.insert(kernel); }

// The offset in this library of the `index`th kernel that has never run, or 0 past the last.
extern "C" [[gnu::visibility("default")]] intptr_t halfops_unreached(int index) {
  for (const void* kernel : std::span(+kFirstKernel, +kEndOfKernels)) {
    if (launched.contains(kernel) || index-- > 0) continue;
    Dl_info library;
    dladdr(kernel, &library);
    return static_cast<const char*>(kernel) - static_cast<const char*>(library.dli_fbase);
  }
  return 0;
}

}  // namespace halfops::host
