"""Trains one model on several devices, of any mix of vendors. Give a target for each process:

torchrun --standalone --nproc-per-node 2 08_several_cards.py rocm:0 webgpu:1
"""

import sys

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

distributed.init_process_group("gloo")
rank, ranks = distributed.get_rank(), distributed.get_world_size()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
points = torch.randn(200, 64, 2)
labels = (points.norm(dim=-1) < 1).long()

# The weights stay PyTorch's, on the CPU, where gloo averages their gradients.
options = {"target": sys.argv[1 + rank], "budget": "1s", "require_device": True}
run = DistributedDataParallel(torch.compile(model, backend="accelc", options=options))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

for x, y in zip(points[:, rank::ranks], labels[:, rank::ranks], strict=True):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(run(x), y)
    loss.backward()
    optimizer.step()

print(f"Rank {rank}, on {options['target']}: loss {loss.item():.3f}")
if rank == 0:
    torch.save(model.state_dict(), "circle.pt")
distributed.destroy_process_group()
