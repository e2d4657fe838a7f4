"""What transformers computes. The first argument names the job, whose result is printed."""

import json
import sys
from pathlib import Path

import peft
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


def small(folder):
    """Writes a small model, with a tokenizer."""
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**SMALL, **VARIANTS["grouped"])).save_pretrained(folder)
    Path(folder, "vocab.json").write_text(json.dumps({chr(33 + id): id for id in range(90)}))
    Path(folder, "merges.txt").write_text("")


def finetune(first, last, tokens, rate):
    """The losses of four steps from the first folder, and that of the last folder as it is."""
    rows = torch.tensor(json.loads(tokens)).view(3, -1)

    def load(folder):
        if not Path(folder, "adapter_config.json").exists():
            return AutoModelForCausalLM.from_pretrained(folder)
        base = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
        model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        return peft.PeftModel.from_pretrained(model, folder, is_trainable=True)

    model, losses = load(first).train(), []
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=float(rate), weight_decay=0.0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    for _ in range(4):
        optimizer.zero_grad()
        loss = model(rows, labels=rows).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses, load(last)(rows, labels=rows).loss.item()


print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
