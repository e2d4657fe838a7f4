"""Times transformers on SmolLM2-135M. It prints the model's folder, and then answers each request.

A request is a dtype, a piece of work and a length; the answer is milliseconds.
"""

import sys
import time
from functools import cache
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
NEW_TOKENS = 32
DEVICE = sys.argv[1]

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
FOLDER = snapshot_download(
    "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
)


@cache
def model(dtype: str) -> Any:
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(FOLDER, dtype=DTYPES[dtype])
    return loaded.to(DEVICE)


def tokens(length: int) -> torch.Tensor:
    return (torch.arange(length, device=DEVICE)[None] * 7919 + 11) % 49152


class Clock:
    """A streamer that notes when the prompt and each new token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate(dtype: str, length: int, count: int) -> list[float]:
    clock, generator, prompt = Clock(), model(dtype), tokens(length)
    with torch.inference_mode():
        generator.generate(
            prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False, streamer=clock
        )
    return clock.times


def prefill(dtype: str, length: int) -> float:
    start, first = generate(dtype, length, 1)
    return first - start


def decode(dtype: str, length: int) -> float:
    _, first, *_, last = generate(dtype, length, 1 + NEW_TOKENS)
    return (last - first) / NEW_TOKENS


print(FOLDER, flush=True)
for request in sys.stdin:
    dtype, work, length = request.split()
    print({"prefill": prefill, "decode": decode}[work](dtype, int(length)) * 1e3, flush=True)
