"""A simulated accelerator behind ckptkit's interface to one, with two device indices.

Its tensors are CPU tensors that it has adopted. Whatever is queued on it happens as late as the rules allow: a kernel
when the host waits for the device, a copy when its own thread waits for it. Until then a copy's target holds poison.
Like CUDA, it applies a conj or neg bit before a fast copy has landed. Like MPS, it has no `take`.
"""

import threading

import torch

from ckptkit.state.devices import accelerator, transfers
from ckptkit.storage import system

DEVICES = [torch.device("cuda", index) for index in (0, 1)]


class SimulatedDevice:
    def __init__(self, patch):
        self.streams, self.pinned, self.fast_copies = {}, [], 0
        self.spoil = lambda target: None
        self.pinning_threads = set()
        """Any but the training's own may meet its capture of a CUDA graph, and break it."""
        self._homes, self._kernels = {}, {device: [] for device in DEVICES}
        empty, take = accelerator.empty, torch.take

        def simulated_empty(shape, stride, dtype, device):
            if device not in DEVICES:
                return empty(shape, stride, dtype, device)
            return self.adopt(poison(empty(shape, stride, dtype, accelerator.HOST)), device)

        def simulated_take(tensor, indices):
            if self.device_of(tensor) in DEVICES:
                raise NotImplementedError("the operator 'aten::take' is not implemented for this device")
            return take(tensor, indices)

        patch(torch, "take", simulated_take)
        patch(torch.Tensor, "take", simulated_take)
        patch(accelerator, "device_of", self.device_of)
        patch(accelerator, "empty", simulated_empty)
        patch(accelerator, "side_stream", lambda device: self.streams.setdefault(device, Stream(self, device)))
        patch(transfers, "_has_worked", set())
        patch(transfers, "_has_failed", set())

    def adopt(self, tensor, device):
        self._homes[tensor.untyped_storage()._cdata] = device, tensor.untyped_storage()
        return tensor

    def device_of(self, tensor):
        return self._homes.get(tensor.untyped_storage()._cdata, [accelerator.HOST])[0]

    def launch(self, device, kernel):
        """Queue the training's own work."""
        self._kernels[device].append(kernel)

    def synchronize(self, *devices):
        for device in devices or DEVICES:
            while self._kernels[device]:
                self._kernels[device].pop(0)()


class Stream:
    def __init__(self, simulator, device):
        self._simulator, self._device, self._thread = simulator, device, threading.local()

    def finish_queued_work(self):
        self._simulator.synchronize(self._device)

    def queue_copy(self, target, source):
        assert set(map(self._simulator.device_of, (target, source))) == {self._device, accelerator.HOST}
        host = target if self._simulator.device_of(source) == self._device else source
        assert not host.numel() or any(start <= host.data_ptr() < end for start, end in self._simulator.pinned), (
            "pageable"
        )
        vars(self._thread).setdefault("queue", []).append((poison(target), without_lazy_sign(source)))

    def wait_for_copies(self):
        for target, source in vars(self._thread).pop("queue", ()):
            self._simulator.spoil(target.copy_(source))
            self._simulator.fast_copies += 1

    def pinned_buffer(self, size):
        self._register(buffer := system.aligned_buffer(size))  # only while the training waits for this thread
        return buffer

    def pin(self, buffer):
        self._simulator.pinning_threads.add(threading.current_thread())
        return self._register(buffer)

    def _register(self, buffer):
        self._simulator.pinned.append(span := (system.address_of(buffer), system.address_of(buffer) + len(buffer)))
        return lambda: self._simulator.pinned.remove(span)


def without_lazy_sign(tensor):
    """What lies in the tensor's memory."""
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return torch._neg_view(tensor) if tensor.is_neg() else tensor


def poison(tensor):
    return tensor.fill_(1 if tensor.dtype is torch.bool else 101)
