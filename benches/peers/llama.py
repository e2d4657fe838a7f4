"""Times transformers and peft on a Llama. It prints the model's folder, and then answers requests.

A request is a dtype, a piece of work and a length; the answer is milliseconds. The model is
SmolLM2-135M on the host. On a card it has Llama 3.2 1B's sizes and random weights.
"""

import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
NEW_TOKENS = 32
DEVICE = sys.argv[1]

warnings.simplefilter("ignore", FutureWarning)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
if DEVICE == "cpu":
    FOLDER = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
else:
    SIZES: dict[str, Any] = {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }
    SCRATCH = tempfile.TemporaryDirectory()
    FOLDER = SCRATCH.name
    with torch.device(DEVICE):
        random: Any = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    random.bfloat16().save_pretrained(FOLDER)
    del random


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


@cache
def adapted(dtype: str) -> tuple[Any, torch.optim.Optimizer]:
    import peft

    tuned = peft.get_peft_model(model(dtype), peft.LoraConfig(r=8, lora_alpha=16)).train()
    trained = [weight for weight in tuned.parameters() if weight.requires_grad]
    return tuned, torch.optim.AdamW(trained, lr=3e-4, weight_decay=0.0, fused=True)


def step(dtype: str, length: int, recompute: bool) -> float:
    (tuned, optimizer), text = adapted(dtype), tokens(length)
    if recompute and not tuned.is_gradient_checkpointing:
        tuned.gradient_checkpointing_enable()
    start = time.perf_counter()
    loss = tuned(text, labels=text, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    return time.perf_counter() - start


WORKS: dict[str, Callable[[str, int], float]] = {
    "prefill": prefill,
    "decode": decode,
    "kept": partial(step, recompute=False),
    "recomputed": partial(step, recompute=True),
}
print(FOLDER, flush=True)
for request in sys.stdin:
    dtype, work, length = request.split()
    print(WORKS[work](dtype, int(length)) * 1e3, flush=True)
