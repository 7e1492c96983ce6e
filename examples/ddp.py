"""torchrun --standalone --nproc-per-node=2 examples/ddp.py runs/distributed"""

from distributed_loop import run
from torch.nn.parallel import DistributedDataParallel

if __name__ == "__main__":
    run(lambda model, device: DistributedDataParallel(model))
