"""Times PyTorch's fused AdamW step, once for each line read, on the shapes in the first line.

The argument is the device.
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
for parameter in parameters:
    parameter.grad = torch.randn_like(parameter)
optimizer = torch.optim.AdamW(parameters, lr=1e-3, fused=True)

for _ in sys.stdin:
    start = time.perf_counter()
    optimizer.step()
    if device.type == "cuda":
        torch.cuda.synchronize()
    print((time.perf_counter() - start) * 1e3, flush=True)
