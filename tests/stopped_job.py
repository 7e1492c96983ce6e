"""A training run with everything that makes an exact resume hard. It reports each step as it starts."""

import os
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import ckptkit

TOTAL, BATCHES_PER_EPOCH = 120, 5


class Augmented(Dataset):
    def __init__(self, length):
        self.points = torch.randn(length, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        noise = torch.randn(8) * random.random() + np.random.rand()
        return self.points[index] + 0.1 * noise, int(self.points[index].sum() > 0)


def main(directory, rank, size, port, seed, persistent, pipe):
    """`seed` matters only to a run's first start."""
    os.setsid()
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo", RES_OPTIONS="attempts:0")
    torch.set_num_threads(1)
    if size > 1:
        dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=size)
    torch.manual_seed(seed + rank), random.seed(seed + rank), np.random.seed(seed + rank)
    network = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.3), nn.Linear(64, 2))
    model = nn.parallel.DistributedDataParallel(network) if size > 1 else network
    average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, TOTAL)
    scaler = torch.amp.GradScaler("cpu", growth_interval=7)
    dataset = Augmented(4 * BATCHES_PER_EPOCH * size)
    order = {"sampler": DistributedSampler(dataset)} if size > 1 else {"shuffle": True}
    workers = {"num_workers": 2, "persistent_workers": persistent, "multiprocessing_context": "fork"}
    loader = ckptkit.ResumableLoader(DataLoader(dataset, 4, **order, **workers))
    state = {"model": model, "average": average, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    state |= {"data": loader, "losses": []}

    batches = loader.cycle()
    for step in ckptkit.CheckpointManager(directory, timeout=60).steps(state, TOTAL, every=BATCHES_PER_EPOCH - 2):
        pipe.send(step)
        pipe.recv()
        points, labels = next(batches)
        loss = nn.functional.cross_entropy(model(points + 0.01 * random.random() * np.random.rand()), labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        average.update_parameters(network)
        state["losses"].append(loss.item())
    if size > 1:
        dist.destroy_process_group()
