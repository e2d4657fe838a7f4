"""Times accelerate's decoding with a Llama's layers elsewhere, once for each line read.

The arguments are the device, where the layers rest (`cpu` or `disk`), the dtype and the folder. It
first prints `true` once the model is loaded, or `false` if transformers or accelerate is missing.
"""

import importlib.util
import os
import sys
import tempfile
import time
import warnings
from typing import Any

import torch

NEW_TOKENS = 16
device, place, dtype, folder = sys.argv[1:]

# Python cannot see the simulated cards of a rehearsal.
packages = ["transformers", "accelerate"]
usable = all(map(importlib.util.find_spec, packages)) and "SIM_CUDA_PATH" not in os.environ
if not usable:
    print("false")
    sys.exit()

import transformers  # noqa: E402

warnings.simplefilter("ignore", FutureWarning)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
others = ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]
with tempfile.TemporaryDirectory() as scratch, torch.inference_mode():
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype={"f32": torch.float32, "bf16": torch.bfloat16}[dtype],
        device_map={"model.layers": place} | dict.fromkeys(others, device),
        offload_folder=scratch,
    )
    print("true", flush=True)
    for _ in sys.stdin:
        output = model((torch.arange(16, device=device)[None] * 7919 + 11) % 49152)
        token = output.logits[:, -1:].argmax(-1)
        token.item()
        start = time.perf_counter()
        for _ in range(NEW_TOKENS):
            output = model(token, past_key_values=output.past_key_values)
            token = output.logits.argmax(-1)
            token.item()
        print((time.perf_counter() - start) * 1e3 / NEW_TOKENS, flush=True)
