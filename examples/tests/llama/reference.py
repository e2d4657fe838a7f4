"""What transformers computes. The first argument names the job, whose result is printed."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

SMALL = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "eos_token_id": None,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VARIANTS = {
    "plain": {},
    "grouped": {"num_key_value_heads": 2, "head_dim": 12, "tie_word_embeddings": True},
    "biased": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
    "llama3": {"rope_parameters": LLAMA3},
    "linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
}


def run(folder, tokens):
    """The last position's logits, and twelve greedy tokens."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor([json.loads(tokens)])
    with torch.no_grad():
        more = model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]
        return [model(ids).logits[0, -1].tolist(), more.tolist()]


def variants(folder, tokens):
    """Writes a small model of each variant below the folder, and runs it."""
    torch.manual_seed(0)
    for name, settings in VARIANTS.items():
        model = LlamaForCausalLM(LlamaConfig(**SMALL, **settings))
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.data += 0.2 * torch.randn_like(parameter)
        if name == "grouped":
            model.config.save_pretrained(f"{folder}/{name}")
            torch.save(model.state_dict(), f"{folder}/{name}/pytorch_model.bin")
        else:
            model.save_pretrained(f"{folder}/{name}", max_shard_size="40KB")
    return {name: run(f"{folder}/{name}", tokens) for name in VARIANTS}


print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
