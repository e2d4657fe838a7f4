"""Writes a small GPT-2 with seeded weights to the file that the argument names.

It prints PyTorch's greedy continuation of the tokens 1 to 5, and the logits of its first step.
"""

import json
import sys

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

WIDTH, HEADS, LAYERS, VOCAB, CONTEXT = 768, 12, 2, 500, 32

torch.manual_seed(0)
shapes = {"wte.weight": (VOCAB, WIDTH), "wpe.weight": (CONTEXT, WIDTH)}
linears = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
for layer in range(LAYERS):
    for name, (inputs, outputs) in linears.items():
        shapes[f"h.{layer}.{name}.weight"] = (inputs * WIDTH, outputs * WIDTH)
        shapes[f"h.{layer}.{name}.bias"] = (outputs * WIDTH,)
norms = ["ln_f", *(f"h.{layer}.ln_{i}" for layer in range(LAYERS) for i in (1, 2))]
shapes |= {f"{norm}.bias": (WIDTH,) for norm in norms}
weights = {key: 0.05 * torch.randn(shape) for key, shape in shapes.items()}
weights |= {f"{norm}.weight": 1 + 0.05 * torch.randn(WIDTH) for norm in norms}
save_file(weights, sys.argv[1])


def norm(x, name):
    return F.layer_norm(x, [WIDTH], weights[f"{name}.weight"], weights[f"{name}.bias"])


def linear(x, name):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def logits(tokens):
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for block in (f"h.{layer}" for layer in range(LAYERS)):
        parts = linear(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn").chunk(3, -1)
        heads = [part.unflatten(-1, (HEADS, -1)).transpose(0, 1) for part in parts]
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(0, 1).flatten(1)
        x = x + linear(mixed, f"{block}.attn.c_proj")
        inner = linear(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")
        x = x + linear(F.gelu(inner, approximate="tanh"), f"{block}.mlp.c_proj")
    return weights["wte.weight"] @ norm(x[-1], "ln_f")


tokens = [1, 2, 3, 4, 5]
first = logits(tokens).tolist()
for _ in range(12):
    tokens.append(int(logits(tokens).argmax()))
print(json.dumps([tokens[5:], first]))
