"""Times PyTorch's fused AdamW step, once for each line read, on the shapes in the first line."""

import json
import sys
import time

import torch

parameters = [torch.randn(shape, requires_grad=True) for shape in json.loads(input())]
for parameter in parameters:
    parameter.grad = torch.randn_like(parameter)
optimizer = torch.optim.AdamW(parameters, lr=1e-3, fused=True)

for _ in sys.stdin:
    start = time.perf_counter()
    optimizer.step()
    print((time.perf_counter() - start) * 1e3, flush=True)
