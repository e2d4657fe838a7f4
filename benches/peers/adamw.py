"""Times PyTorch's fused AdamW step, once for each line read, on the shapes in the first line.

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

for _ in sys.stdin:
    start = time.perf_counter()
    with torch.no_grad():
        if narrow:
            torch._foreach_copy_(gradients, narrow_gradients)
        optimizer.step()
        if narrow:
            torch._foreach_copy_(narrow_weights, parameters)
    if device.type == "cuda":
        torch.cuda.synchronize()
    print((time.perf_counter() - start) * 1e3, flush=True)
