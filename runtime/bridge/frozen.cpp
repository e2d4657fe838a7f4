// Marks a tensor through the name that autograd keeps for it.
#include "bridge.h"

#include <torch/csrc/autograd/variable.h>

static const char MARK[] = "frozen by typetorch";

extern "C" char *tt_mark_frozen(const at::Tensor *tensor) {
  return guarded([&] { torch::autograd::impl::set_name(*tensor, MARK); });
}

extern "C" char *tt_was_frozen(const at::Tensor *tensor, bool *marked) {
  return guarded([&] { *marked = tensor->name() == MARK; });
}
