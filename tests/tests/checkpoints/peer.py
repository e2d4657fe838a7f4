"""Loads ours.safetensors, writes PyTorch's own checkpoints, and prints the values of both."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_model, save_file, save_model
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(5, 4)
        self.h = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.norm = nn.BatchNorm2d(2)
        self.head = nn.Linear(4, 5, bias=False)
        self.head.weight = self.wte.weight


def values(model):
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {key: tensor.double().flatten().tolist() for key, tensor in tensors}


ours = Model()
load_model(ours, "ours.safetensors", strict=True)

theirs = Model()
theirs.norm(torch.randn(3, 2, 2, 2))
state = {key: tensor.clone() for key, tensor in theirs.state_dict().items()}
save_model(theirs, "tied")
save_file(state, "both")

Path("sharded").mkdir()
shards = {key: f"model-{i % 3 + 1:05}-of-00003.safetensors" for i, key in enumerate(state)}
for shard in set(shards.values()):
    save_file({key: state[key] for key in state if shards[key] == shard}, f"sharded/{shard}")
Path("sharded/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))

seen = {"ours": values(ours), "theirs": values(theirs)}
save_model(theirs.bfloat16(), "bf16")
print(json.dumps({**seen, "rounded": values(theirs)}))
