"""Writes files with torch.save, and prints the dtype, shape and values of each one's tensors."""

import argparse
import json
import os
from collections import defaultdict

import numpy
import torch
from torch import nn


class RunsACommand:
    def __reduce__(self):
        return os.system, ("touch executed",)


def leaves(value, key=""):
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided:
            plain = value.detach().resolve_conj().resolve_neg()
            real = torch.view_as_real(plain) if plain.is_complex() else plain
            yield key, [list(value.shape), real.double().flatten().tolist()]
    elif isinstance(value, dict | list | tuple):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{key}.{name}" if key else str(name))


torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm2d(2), nn.Linear(4, 5, bias=False))
model[2].weight = model[0].weight
optimizer = torch.optim.AdamW(model.parameters())
model[0].weight.sum().backward()
optimizer.step()

base, tagged = torch.randn(4, 6), torch.randn(2)
tagged.note = "an attribute"
complexes = torch.randn(3, dtype=torch.cfloat)
views = {
    "transposed": base.t(),
    "rows": base[1:3],
    "columns": base[:, 1::2],
    "expanded": base[2, :2].expand(3, 2),
    "scalar": base[3, 5],
    "empty": base[4:],
    "last": torch.randn(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
    "parameter": nn.Parameter(base),
    "tagged": tagged,
    "conjugate": complexes.conj(),
    "negative": complexes.clone().conj().imag,
}
old_dtypes = "bool uint8 int8 int16 int32 int64 half bfloat16 float double complex64 complex128"
new_dtypes = "uint16 uint32 uint64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"
old, new = (
    {name: torch.tensor([0, 1, 3]).to(getattr(torch, name)) for name in names.split()}
    for names in (old_dtypes, new_dtypes)
)
run = {
    "model": model.state_dict(),
    "optimizer": optimizer.state_dict(),
    "epoch": 3,
    "best": 0.25,
    "history": [0.5, 0.25],
    "kept": defaultdict(list, {7: [base, (base[0],)]}),
    "arguments": argparse.Namespace(weights=base),
    "array": numpy.zeros(3),
    "sparse": base.to_sparse(),
    "hook": RunsACommand(),
}
before_zip = {"_use_new_zipfile_serialization": False}
files = {
    "state.pt": (model.state_dict(), {}),
    "run.pth": (run, {}),
    "run_old.pth": (run, before_zip),
    "run_protocol_5.pth": (run, {"pickle_protocol": 5}),
    "views.pt": (views, {}),
    "views_old.pt": (views, before_zip),
    "dtypes.pt": (old | new, {}),
    "dtypes_old.pt": (old, before_zip),
    "one.pt": (base, {}),
}
for name, (value, options) in files.items():
    torch.save(value, name, **options)
torch.save(model, "module.pt")

os.mkdir("sharded")
where = {key: f"pytorch_model-0000{1 + (key < '1')}-of-00002.bin" for key in model.state_dict()}
for shard in set(where.values()):
    part = {key: value for key, value in model.state_dict().items() if where[key] == shard}
    torch.save(part, f"sharded/{shard}")
with open("sharded/pytorch_model.bin.index.json", "w") as index:
    json.dump({"metadata": {}, "weight_map": where}, index)
files["sharded"] = files["state.pt"]
print(json.dumps({name: dict(leaves(value)) for name, (value, _) in files.items()}))
