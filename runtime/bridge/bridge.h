// Shared by the bridge's files. The bridge only exposes what libtorch has and tch lacks;
// decisions are made in Rust. A `tch::Tensor` is a pointer to a heap-allocated `at::Tensor`.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>

// Runs `body`, and returns null or a `malloc`ed message, so that nothing unwinds into Rust.
// `sys::check` is the other half.
template <typename Body> char *guarded(Body &&body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const c10::Error &error) {
    return strdup(error.what_without_backtrace());
  } catch (const std::exception &error) {
    return strdup(error.what());
  } catch (...) {
    return strdup("libtorch threw an unknown exception");
  }
}

// The other way: throws the message that a callback of Rust's has returned, if it has.
inline void rethrow(char *message) {
  std::unique_ptr<char, decltype(&free)> owned(message, &free);
  TORCH_CHECK(!message, message);
}

// Frees the origin of a hollow storage, and so tells such a storage from any other.
void release_origin(void *origin);

// Each struct that Rust repeats has the same assertions on its layout on both sides.

// `sys::RawDevice`: the numbers are those of `c10::DeviceType`.
struct RawDevice {
  int8_t type;
  int8_t index;

  operator c10::Device() const { return {static_cast<c10::DeviceType>(type), index}; }
};
static_assert(sizeof(RawDevice) == 2 && offsetof(RawDevice, index) == 1);
