"""Does the work that the first argument names on the checkpoint that the second does.

The work is `FROM ROUTE DTYPE COPIES PARTS`. It answers the lines that `contender.rs` describes.
"""

import os
import sys
import time

import torch
from safetensors.torch import load_file

work, path = sys.argv[1:]
if "SIM_CUDA_PATH" in os.environ:
    # A rehearsal: Python cannot see simulated cards.
    work = work.replace("cuda:0", "cpu")
source, route, dtype_name, copies, parts = work.split()
devices = [torch.device(name) for name in route.split(",")]
dtype = getattr(torch, dtype_name)


def read() -> list[torch.Tensor]:
    stored = load_file(path)
    tensors = [stored[str(i)].to(source, copy=True) for i in range(len(stored))]
    if parts == "Gather":
        return [part.clone() for part in tensors[0].chunk(4)] + tensors
    return [tensor.requires_grad_(parts == "Whole") for tensor in tensors]


model = [] if source == "file" else read()


def move() -> list[torch.Tensor]:
    if parts == "Scatter":
        return [part.clone() for part in model[0].chunk(4)]
    if parts == "Gather":
        return [torch.cat(model[:4])]
    if source == "file":
        tensors = list(load_file(path, device=str(devices[0])).values())
    else:
        tensors = model
        for device in devices:
            with torch.no_grad():
                tensors = [t.to(device, dtype, False, True).requires_grad_() for t in tensors]
    if "cuda" in work:
        torch.cuda.synchronize()
    return tensors


def answer(request: str) -> float:
    count = range(int(copies))
    if request == "checksum":
        results = [t.detach().cpu() for _ in count for t in move()]
        return sum(int(t.view(-1).view(torch.int16).sum()) for t in results)
    start = time.perf_counter()
    if request == "once":
        _kept = [move() for _ in count]
        return (time.perf_counter() - start) * 1e3
    for _ in range(int(request)):
        [move() for _ in count]
    return (time.perf_counter() - start) * 1e3 / int(request)


print("ready", flush=True)
for line in sys.stdin:
    print(answer(line.strip()), flush=True)
