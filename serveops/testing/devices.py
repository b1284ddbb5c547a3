"""Copies NumPy arrays to and from one framework's device."""

import platform
from typing import Any

import numpy as np

from serveops.backends.frameworks import Tensor


class Device:
    """The NumPy device. Each framework's subclass overrides these methods."""

    name = "numpy"
    kind = "cpu"  # The device's name in the op table.
    exp_ln_ulps = 0  # The error of exp and ln to allow, beyond that of a C library.
    defers_faults = False  # Whether `check` raises a fault, instead of the op's call.
    writes_views = True  # Whether an op can write in place to a strided view.

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return array.copy()

    def to_host_tensor(self, array: np.ndarray) -> Tensor:
        return array.copy()

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        """Returns `tensor` as an array. Raises `AssertionError` if it is on another device."""
        if not isinstance(tensor, np.ndarray):
            raise AssertionError(f"expected a NumPy array, got {type(tensor).__name__}")
        return tensor

    def reverse_axes(self, tensor: Tensor) -> Tensor:
        return tensor.T

    def get_chip_name(self) -> str:
        return f"{platform.machine()} CPU"

    def synchronize(self) -> None:
        """Returns once the device is idle."""


class TorchDevice(Device):
    def __init__(self, device: str) -> None:
        import torch

        self.torch: Any = torch
        self.device = torch.empty(0, device=device).device
        self.name = f"torch:{self.device}"
        self.kind = self.device.type
        self.defers_faults = self.device.type != "cpu"
        # CANN states no bound. 32 ulps is eight times the error that the simulated NPU injects.
        self.exp_ln_ulps = 32 if self.kind == "npu" else 0

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return self.to_host_tensor(array).to(self.device)

    def to_host_tensor(self, array: np.ndarray) -> Tensor:
        return self.torch.from_numpy(array.copy())

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        if not isinstance(tensor, self.torch.Tensor) or tensor.device != self.device:
            raise AssertionError(f"expected a tensor on {self.device}, got {tensor!r:.200}")
        return tensor.detach().cpu().numpy()

    def reverse_axes(self, tensor: Tensor) -> Tensor:
        return tensor.permute(*reversed(range(tensor.ndim)))

    def get_chip_name(self) -> str:
        module = self.torch.get_device_module(self.device)
        return (
            module.get_device_name(self.device) if self.defers_faults else super().get_chip_name()
        )

    def synchronize(self) -> None:
        self.torch.get_device_module(self.device).synchronize(self.device)


class PaddleDevice(Device):
    writes_views = False

    def __init__(self, device: str) -> None:
        """`device` is "cpu", or "gpu" or "cuda" with an optional index."""
        import paddle

        self.paddle: Any = paddle
        try:
            self.place = paddle.to_tensor(0, place=device.replace("cuda", "gpu")).place
        except AttributeError:  # Raised for a device type that the Paddle build lacks.
            raise ValueError(f"this build of Paddle has no such device: {device!r}") from None
        self.name = f"paddle:{device}"
        self.defers_faults = not self.place.is_cpu_place()
        self.kind = "cuda" if self.defers_faults else "cpu"

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return self.paddle.Tensor(array.copy(), self.place)

    def to_host_tensor(self, array: np.ndarray) -> Tensor:
        return self.paddle.Tensor(array.copy(), self.paddle.CPUPlace())

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        if not isinstance(tensor, self.paddle.Tensor) or str(tensor.place) != str(self.place):
            raise AssertionError(f"expected a tensor on {self.place}, got {tensor!r:.200}")
        return tensor.numpy()

    def reverse_axes(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(list(reversed(range(tensor.ndim))))

    def get_chip_name(self) -> str:
        is_gpu = self.place.is_gpu_place()
        return (
            self.paddle.device.cuda.get_device_name(self.place.gpu_device_id())
            if is_gpu
            else super().get_chip_name()
        )

    def synchronize(self) -> None:
        if self.defers_faults:
            self.paddle.device.synchronize(self.place)
