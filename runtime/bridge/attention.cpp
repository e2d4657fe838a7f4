// The flash attention kernel for cards, by name.
#include "bridge.h"

#include <ATen/ops/_scaled_dot_product_flash_attention.h>

extern "C" char *tt_flash_attention(const at::Tensor *const operands[3], double dropout, bool causal, const double *scale,
                                    at::Tensor **out) {
  return guarded([&] {
    auto results = at::_scaled_dot_product_flash_attention(*operands[0], *operands[1], *operands[2], dropout, causal, false,
                                                           scale ? std::optional(*scale) : std::nullopt);
    *out = new at::Tensor(std::get<0>(results));
  });
}
