"""Moves the checkpoint that the argument names, once for each request read.

A request is `QUESTION FROM TO DTYPE COPIES CALLS`, where the question is `fresh` or `again` for a
time, `peak` or `checksum`. With THP_MEM_ALLOC_ENABLE set, this is PyTorch at its best, and its
copies do not block.
"""

import ctypes
import os
import sys
import time
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file

TUNED = "THP_MEM_ALLOC_ENABLE" in os.environ


@cache
def model(device: str) -> list[torch.Tensor]:
    stored = load_file(sys.argv[1])
    return [stored[str(i)].to(device, copy=True).requires_grad_() for i in range(len(stored))]


def move(source: str, route: list[str], dtype: torch.dtype) -> list[torch.Tensor]:
    if source == "file":
        tensors = list(load_file(sys.argv[1], device=route[0]).values())
    else:
        tensors = model(source)
        for device in map(torch.device, route):
            with torch.no_grad():
                tensors = [t.to(device, dtype, TUNED, True).requires_grad_() for t in tensors]
    if "cuda" in source + "".join(route):
        torch.cuda.synchronize()
    return tensors


def status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def answer(request: str) -> float:
    if "SIM_CUDA_PATH" in os.environ:
        # A rehearsal: Python cannot see simulated cards.
        request = request.replace("cuda:0", "cpu")
    question, source, route, dtype, copies, calls = request.split()
    arguments = source, route.split(","), getattr(torch, dtype)
    if source != "file":
        model(source)
    if question != "again":
        ctypes.CDLL(None).malloc_trim(0)
        torch.cuda.empty_cache()
    if question == "peak":
        Path("/proc/self/clear_refs").write_text("5")
        before = status("VmRSS")
    count = range(int(copies))
    start = time.perf_counter()
    for _ in range(int(calls)):
        results = [move(*arguments) for _ in count]
    elapsed = time.perf_counter() - start
    if question == "peak":
        return (status("VmHWM") - before) / 1024
    if question == "checksum":
        return sum(int(t.detach().cpu().view(-1).view(torch.int16).sum()) for t in results[-1])
    return elapsed * 1e3 / int(calls)


for line in sys.stdin:
    print(answer(line), flush=True)
