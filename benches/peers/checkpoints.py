"""Times one load or save for each line read, on the checkpoint that the argument names."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

source = Path(sys.argv[1])
weights = {key: tensor.clone() for key, tensor in load_file(source).items()}


def load() -> None:
    """What `load_state_dict` does, without its walk over the modules."""
    for key, tensor in load_file(source).items():
        weights[key].copy_(tensor)


def save(write: Callable[..., None], name: str) -> None:
    path = source.with_name(name)
    write(weights, path)
    with path.open("rb") as file:
        os.fsync(file.fileno())


jobs: dict[str, Callable[[], None]] = {
    "load": load,
    "save_file": lambda: save(save_file, "pytorch.safetensors"),
    "torch.save": lambda: save(torch.save, "pytorch.pt"),
}
for line in sys.stdin:
    start = time.perf_counter()
    jobs[line.strip()]()
    print((time.perf_counter() - start) * 1e3, flush=True)
