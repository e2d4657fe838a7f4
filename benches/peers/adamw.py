"""Times PyTorch's updates of a model with the shapes in the first line. Each later one names one.

The arguments are the device, and `bf16` for weights and gradients in that dtype beside f32 master
weights.
"""

import json
import os
import sys
import time

import torch

# Python cannot see the simulated cards of a rehearsal.
device = torch.device("cpu" if "SIM_CUDA_PATH" in os.environ else sys.argv[1])
shapes = json.loads(input())
parameters = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
gradients = [torch.randn_like(parameter) for parameter in parameters]
for parameter, gradient in zip(parameters, gradients, strict=True):
    parameter.grad = gradient
optimizer = torch.optim.AdamW(parameters, lr=1e-3, fused=True)

narrow = "bf16" in sys.argv[2:]
narrow_weights = [parameter.detach().bfloat16() for parameter in parameters if narrow]
narrow_gradients = [gradient.bfloat16() for gradient in gradients if narrow]
averages = [parameter.detach().clone() for parameter in parameters]


def step() -> None:
    if narrow:
        torch._foreach_copy_(gradients, narrow_gradients)
    optimizer.step()
    if narrow:
        torch._foreach_copy_(narrow_weights, parameters)


def clip() -> None:
    torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)


def average() -> None:
    torch._foreach_lerp_(averages, parameters, 1e-3)


for request in sys.stdin:
    if request == "clip\n":
        torch._foreach_mul_(gradients, 2.0)
        if device.type == "cuda":
            torch.cuda.synchronize()
    start = time.perf_counter()
    with torch.no_grad():
        {"step": step, "clip": clip, "average": average}[request.strip()]()
    if device.type == "cuda":
        torch.cuda.synchronize()
    print((time.perf_counter() - start) * 1e3, flush=True)
