"""A small network that learns two spirals, and resumes by itself: python examples/train.py DIRECTORY [MIRROR]"""

import sys
from typing import Any

import torch
from torch import nn

import ckptkit

TOTAL_STEPS = 600
SAVE_EVERY = 50


def spirals(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels, radius = torch.randint(2, (count,)), torch.rand(count)
    angle = 9 * radius + torch.pi * labels
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1) + 0.02 * torch.randn(count, 2), labels


def main(directory: str = "runs/spirals", mirror: str | None = None) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(2, 1024),
        nn.BatchNorm1d(1024),
        nn.GELU(),
        nn.Dropout(0.1),
        nn.Linear(1024, 1024),
        nn.GELU(),
        nn.Linear(1024, 2),
    )
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, TOTAL_STEPS)
    points, labels = spirals(2000)

    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "examples": 0}
    keep = [ckptkit.Last(3), ckptkit.Best("val_loss", "min", weights_only=True)]
    manager = ckptkit.CheckpointManager(directory, keep=keep, mirror=mirror)
    restored = manager.restore(state)  # steps() would do this by itself
    print(f"resuming after step {restored.step}" if restored else "starting afresh", flush=True)
    for step in manager.steps(state, TOTAL_STEPS, every=SAVE_EVERY):
        batch, targets = spirals(64)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model.train()(batch), targets).backward()
        optimizer.step()
        scheduler.step()
        state["examples"] += len(batch)
        if step % SAVE_EVERY == 0:
            with torch.no_grad():
                val_loss = nn.functional.cross_entropy(model.eval()(points), labels)
            manager.request_save({"val_loss": val_loss})
            print(f"step {step}: val_loss {val_loss:.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
