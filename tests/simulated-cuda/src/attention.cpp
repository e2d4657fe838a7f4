// The choice of attention kernel that an H100 makes, and two of the kernels: their checks, and then the formula.
#include "arguments.h"

#include <ATen/SDPBackend.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/library.h>

namespace sim {
namespace {
using Mask = const std::optional<Tensor> &;

bool is_fusable(const Tensor &x) { return x.dim() == 4 && x.numel() > 0 && x.stride(3) == 1 && x.size(3) % 8 == 0; }

int64_t sdp_choice(const Tensor &q, const Tensor &k, const Tensor &v, Mask, double, bool, std::optional<double>, bool) {
  bool fits = is_fusable(q) && is_fusable(k) && is_fusable(v) && q.size(0) == k.size(0);
  if (fits && at::isReducedFloatingType(q.scalar_type())) return int64_t(at::SDPBackend::cudnn_attention);
  fits = fits && q.scalar_type() == at::kFloat && q.size(1) == k.size(1);
  return int64_t(fits ? at::SDPBackend::efficient_attention : at::SDPBackend::math);
}

std::tuple<Tensor, Tensor, Tensor, Tensor, c10::SymInt, c10::SymInt, Tensor, Tensor, Tensor>
flash_attention(const Tensor &q, const Tensor &k, const Tensor &v, double dropout, bool causal, bool,
                std::optional<double> scale) {
  TORCH_CHECK(at::isReducedFloatingType(q.scalar_type()), "flash attention takes only f16 and bf16");
  TORCH_CHECK(k.sizes() == v.sizes(), "flash attention takes keys and values of one shape");
  TORCH_CHECK(!causal || q.size(2) == k.size(2), "flash attention aligns its causal mask otherwise");
  Tensor none, mixed = at::scaled_dot_product_attention(q, k, v, {}, dropout, causal, scale, true);
  return {mixed, none, none, none, 0, 0, none, none, none};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> efficient_attention(const Tensor &q, const Tensor &k, const Tensor &v, Mask bias,
                                                               bool for_backward, double dropout, bool causal,
                                                               std::optional<double> scale) {
  TORCH_CHECK(q.size(1) == k.size(1), "efficient attention takes no groups");
  if (bias && bias->defined()) {
    TORCH_CHECK(bias->scalar_type() == q.scalar_type(), "the bias must have the queries' dtype");
    TORCH_CHECK(bias->sizes().equals({q.size(0), q.size(1), q.size(2), k.size(2)}), "the bias is not broadcast");
    TORCH_CHECK(bias->stride(3) == 1 && (bias->stride(0) | bias->stride(1) | bias->stride(2)) % 8 == 0,
                "the bias is not aligned");
  }
  Tensor none, mixed = at::scaled_dot_product_attention(q, k, v, bias, dropout, causal, scale);
  TORCH_CHECK(for_backward || !mixed.requires_grad(), "the backward pass needs the log of each row's sum");
  return {mixed, none, none, none};
}

void register_attention(torch::Library &library) {
  library.impl("_fused_sdp_choice", &sdp_choice);
  library.impl("_scaled_dot_product_flash_attention", &flash_attention);
  library.impl("_scaled_dot_product_efficient_attention", &efficient_attention);
}

// Above autograd, the formula has its own gradient.
TORCH_LIBRARY_IMPL(aten, AutogradCUDA, library) { register_attention(library); }
TORCH_LIBRARY_IMPL(aten, CUDA, library) { register_attention(library); }
} // namespace
} // namespace sim
