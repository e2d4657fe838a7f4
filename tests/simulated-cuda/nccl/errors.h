// How a call fails. It throws, and its C function returns the code.
#pragma once

#include <c10/util/StringUtil.h>

#include <nccl.h>

#include <atomic>
#include <cstring>

namespace sim::nccl {
// As with NCCL, the process has one, whatever the thread or communicator.
inline std::atomic<const char *> last_error = "";

inline ncclResult_t report(ncclResult_t code, const std::string &reason) {
  last_error = strdup(reason.c_str());
  return code;
}

template <typename... Parts> void require(bool condition, ncclResult_t otherwise, const Parts &...reason) {
  if (!condition) throw report(otherwise, c10::str(reason...));
}

// Whether `SIM_NCCL` asks for this defect.
inline bool has_defect(std::string_view name) {
  const char *chosen = getenv("SIM_NCCL");
  return chosen && chosen == name;
}
} // namespace sim::nccl
