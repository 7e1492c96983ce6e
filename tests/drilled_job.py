"""A training script for `ckptkit drill`. Its arguments are the run's directory and the faults to plant."""

import os
import random
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

import ckptkit


class EMA:
    def __init__(self, tensors):
        self.tensors = [each.detach().clone() for each in tensors]

    def update(self, tensors):
        for each, new in zip(self.tensors, tensors, strict=True):
            each.lerp_(new.detach(), 0.1)


run, flags = Path(sys.argv[1]), set(sys.argv[2:])
rank = os.environ.get("RANK", "")
if "files" in flags:
    log = open(run.parent / f"log{rank}.txt", "a", buffering=1)  # noqa: SIM115
if "RANK" in os.environ:
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(), nn.Linear(32, 1))
ema, for_evaluation = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn()), nn.Linear(32, 1)
wrapped = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
scaler, generator = torch.amp.GradScaler("cpu", 4.0), torch.Generator().manual_seed(1)
loader = DataLoader(torch.randn(64, 8), batch_size=4, shuffle=True, num_workers=2 * ("workers" in flags))
loader = loader if "loader" in flags else ckptkit.ResumableLoader(loader)

state = {"model": wrapped, "optimizer": optimizer, "scheduler": scheduler, "ema": ema, "scaler": scaler}
state |= {"loader": loader, "generator": generator, "seen": 0, "seconds": 0.0}
state = {name: value for name, value in state.items() if name not in flags}
average = {name: each.detach().clone() for name, each in model.named_parameters()}
state |= {} if "average" in flags else {"average": average}
own_ema, for_the_log = EMA(model.parameters()), EMA([torch.tensor(0.0)])
per_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) if "per epoch" in flags else None
directory = run / str(time.time()) if "new directory" in flags else run
manager = ckptkit.CheckpointManager(directory, mirror=f"{run}-mirror" if "mirror" in flags else None)
if manager.restore(state) and "raises" in flags:
    raise KeyError("only on a resume")
if "no steps" in flags:
    sys.exit()

total, seen = 4 if "short" in flags else 1000, 0
batches = iter(loader) if "loader" in flags else loader.cycle()
ahead = torch.randn(8) if "fetches ahead" in flags else 0
center, temperature, best = torch.zeros(8), nn.Parameter(torch.ones(1)), 1e9
forward = torch.compile(wrapped) if "compiles" in flags else wrapped
try:
    for step in manager.steps(state, total, every=2):
        if "hangs" in flags:
            Path(f"{run}.pid{rank}").write_text(str(os.getpid()))
            time.sleep(600)
        state["seen"], seen = state.get("seen", 0) + 1, seen + 1
        if "warm-up" in flags:
            optimizer.param_groups[0]["lr"] = 0.01 * seen / 100
        batch = next(batches) + torch.randn(8, generator=generator) * (seen if "counter" in flags else state["seen"])
        if "fetches ahead" in flags:
            batch, ahead = batch + ahead, torch.randn(8)
        if "center" in flags:
            batch = batch - center.lerp_(batch.mean(0), 0.5)
        if "temperature" in flags:
            temperature.data *= 0.9
        if "best" in flags and step < best:
            best = float(step)
            torch.save(model.state_dict(), run.parent / "best.pt")
        scaler.scale(forward(batch).square().mean()).backward()
        if step % (100 if "never steps" in flags else 4 if "accumulates" in flags else 1) == 0:
            for parameter in model.parameters() if "noisy" in flags else ():
                parameter.grad *= 1 + 1e-5 * torch.tensor(
                    [random.SystemRandom().random() for _ in parameter.view(-1)]
                ).view_as(parameter)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scheduler.step()
        if "late ema" not in flags or step == 5:
            ema.update_parameters(model)
        before = [each.detach().clone() for each in model.parameters()]
        for each, parameter in zip(average.values(), before, strict=True):
            each.lerp_(parameter, 0.1)
        for_the_log.update([batch.mean()])
        if "own ema" in flags:
            own_ema.update(before)
        if "clock" in flags:
            state["seconds"] = time.time()
        if "nan" in flags and step == 5:
            model[2].bias.data.fill_(float("nan"))
        for_evaluation.load_state_dict(model[2].state_dict())
        if "files" in flags:
            earlier = Path(log.name).read_text().split()
            assert earlier == list(map(str, range(1, step))), f"step {step} finds the log at {earlier}"
            print(step, file=log)
            for place in (run.parent / f"old{rank}.pt", f"memory://drilled/old{rank}.pt"):
                assert step in (1, 5) or ckptkit.load(place) == step - 1
                ckptkit.save(step, place)
            torch.save(step, run.parent / f"new{rank}.pt")
            manager.request_save({"loss": 1.0})
            for oldest in manager.checkpoints()[:1]:
                manager.pin(oldest)
finally:
    (run.parent / "after the loop").touch()
