"""Constructs a model and loads it, once, when it reads a line. The time includes a read of it all.

The arguments are `usual` or `mapped`, and a checkpoint. A mapped model has its weights in the file.
"""

import sys
import time

import torch
from safetensors import safe_open
from safetensors.torch import load_file

way, path = sys.argv[1:]
with safe_open(path, "pt") as file:
    shapes = [file.get_slice(str(index)).get_shape() for index in range(len(file.keys()))]
print("ready", flush=True)
input()
start = time.perf_counter()
if way == "mapped":
    model = torch.nn.ParameterList(torch.empty(shape, device="meta") for shape in shapes)
else:
    model = torch.nn.ParameterList(torch.empty(shape).uniform_() for shape in shapes)
model.load_state_dict(load_file(path), assign=way == "mapped")
with torch.no_grad():
    for weight in model:
        weight.sum()
print((time.perf_counter() - start) * 1e3, flush=True)
