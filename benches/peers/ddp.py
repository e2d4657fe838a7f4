"""One rank of DistributedDataParallel or FSDP2 on Gloo, which times one step for each line read."""

import sys
import time

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard

stored = load_file(sys.argv[1])
dist.init_process_group("gloo")
x, y = (stored.pop(key).chunk(2)[dist.get_rank()].clone() for key in ("x", "y"))
layers = nn.ModuleList(nn.Linear(x.shape[1], x.shape[1]) for _ in range(len(stored) // 2))
layers.load_state_dict(stored)
del stored
stack = nn.Sequential(*(nn.Sequential(layer, nn.Tanh()) for layer in layers))
model: nn.Module = stack
if sys.argv[2] == "sharded":
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in (*stack, stack):
        fully_shard(module, mesh=mesh)
else:
    model = nn.parallel.DistributedDataParallel(stack, gradient_as_bucket_view=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)

for line in sys.stdin:
    if line.strip() == "loss":
        with torch.no_grad():
            print(nn.functional.mse_loss(stack(x), y).item(), flush=True)
        continue
    start = time.perf_counter()
    optimizer.zero_grad()
    torch.autograd.backward(nn.functional.mse_loss(model(x), y))
    optimizer.step()
    print((time.perf_counter() - start) * 1e3, flush=True)
dist.destroy_process_group()
