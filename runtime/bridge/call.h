// An operator with its arguments.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

struct Call {
  c10::OperatorHandle op;
  torch::jit::Stack arguments;
};
