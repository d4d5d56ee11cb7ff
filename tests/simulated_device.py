"""An accelerator made of CPU tensors, for what can be tested of CUDA and MPS without them.

It rejects mixed devices and float64, counts ops and the reads that would make the host wait, and
can be given faulty kernels. Its queue runs only when the host waits, as if the host were always
ahead: until then an event has not happened, and a copy that did not block holds NaN.

It says nothing about real kernels or timing. It becomes the accelerator of
its process for good, so `on_simulated_device` runs each scenario in a fork:

    def scenario(simulated):
        quiet_trainer(**simulated.trainer_options()).fit(model, loader)
        return simulated.syncs

    assert on_simulated_device(scenario) == 0
"""

import math
from functools import partial

import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

from lightning_guard.compat.dispatch import tensors_in
from tests.support import in_fork

aten = torch.ops.aten
NAME = "simulated"

# Their result, or its shape, has to reach the host.
SYNCING = {
    aten._local_scalar_dense,
    aten.equal,
    aten.nonzero,
    aten.masked_select,
    aten._unique2,
}
FACTORIES = (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
    aten.eye.m,
    aten.linspace.default,
    aten.randperm.default,
)


class SimulatedDevice:
    """The device of this process.

    Attributes:
        ops: How many kernels have been queued. A view is none.
        done: How many of them have run.
        syncs: How often the host has waited for all of them.
        waits: How often it has waited for an event, with later work queued behind that.
        bytes_to_host: How much has been copied from the device.
        faults: For an op such as `aten.convolution_backward`, a function of its result and
            arguments, all on the CPU, that returns the result to use instead.
    """

    def __init__(self):
        backend_registration._setup_privateuseone_for_python_backend(NAME)
        self.device = torch.device(NAME, 0)
        self.ops = self.done = self.syncs = self.waits = 0
        self._copies = []
        getattr(torch, NAME).Event = partial(_Event, self)
        self.bytes_to_host = 0
        self.faults = {}
        DeviceTensor.simulated = self
        self._kernels = torch.library.Library("aten", "IMPL")
        for op in FACTORIES:
            self._kernels.impl(op, partial(_make, op), "PrivateUse1")
        self._kernels.impl(aten._copy_from.default, _copy_from, "PrivateUse1")

    def run_until(self, op):
        self.syncs += op == self.ops
        self.waits += op < self.ops
        self.done = op
        while self._copies and self._copies[0][0] <= op:
            _, target, values = self._copies.pop(0)
            target.data.copy_(values)

    def copy_later(self, target):
        self._copies.append((self.ops, target, target.detach().clone()))
        target.data.fill_(math.nan if target.is_floating_point() else 1)

    def trainer_options(self):
        """Return the arguments that put a Trainer on this device."""
        strategy = SingleDeviceStrategy(self.device, accelerator=_Accelerator())
        return {"accelerator": "auto", "strategy": strategy}


class _Event:
    def __init__(self, simulated):
        self.simulated, self.op = simulated, 0

    def record(self):
        self.op = self.simulated.ops

    def query(self):
        return self.simulated.done >= self.op

    def synchronize(self):
        if not self.query():
            self.simulated.run_until(self.op)


class DeviceTensor(torch.Tensor):
    simulated: SimulatedDevice

    @staticmethod
    def __new__(cls, host):
        if host.dtype == torch.float64:
            raise TypeError(f"The {NAME} device does not support float64.")
        is_dense = host.layout == torch.strided
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            host.shape,
            strides=host.stride() if is_dense else None,
            storage_offset=host.storage_offset() if is_dense else None,
            dtype=host.dtype,
            layout=host.layout,
            device=cls.simulated.device,
        )
        tensor.host = host
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return f"DeviceTensor({self.host!r})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs, simulated, packet = kwargs or {}, cls.simulated, op.overloadpacket
        _reject_mixed_devices(op, args, kwargs)
        host_args = _mapped(_on_host, args)
        host_kwargs = {name: _mapped(_on_host, value) for name, value in kwargs.items()}
        result = op(*host_args, **host_kwargs)
        if packet in simulated.faults:
            result = simulated.faults[packet](result, *host_args, **host_kwargs)
        leaves_device = kwargs.get("device") == torch.device("cpu")
        if packet is aten.copy_:
            leaves_device = not isinstance(args[0], cls)
        is_copy = packet in (aten.copy_, aten._to_copy)
        simulated.ops += not op.is_view
        if is_copy and leaves_device and (kwargs.get("non_blocking") or args[2:] == (True,)):
            simulated.copy_later(result)
        elif packet in SYNCING or (is_copy and leaves_device):
            simulated.run_until(simulated.ops)
        if leaves_device:
            simulated.bytes_to_host += result.numel() * result.element_size() if is_copy else 0
            return result
        wrapped = _mapped(lambda x: cls(x) if isinstance(x, torch.Tensor) else x, result)
        if result is None or any(t.layout != torch.strided for t in tensors_in([*args, result])):
            return args[0] if result is not None and result is host_args[0] else wrapped
        return return_and_correct_aliasing(op, args, kwargs, wrapped)


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def _mapped(function, value):
    """An op's arguments nest only in sequences, and torch's pytree would double a test's time."""
    if isinstance(value, (list, tuple)):
        return type(value)([_mapped(function, each) for each in value])
    return function(value)


def _on_host(value):
    if isinstance(value, torch.device) and value.type == NAME:
        return torch.device("cpu")
    return value.host if isinstance(value, DeviceTensor) else value


def _reject_mixed_devices(op, args, kwargs):
    """Allow what CUDA allows: copies, scalars and indices from the host."""
    if op.overloadpacket is aten.copy_:
        return
    if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_):
        args = (args[0], *args[2:])
    for tensor in tensors_in([*args, *kwargs.values()]):
        if not isinstance(tensor, DeviceTensor) and tensor.ndim:
            raise RuntimeError(f"Expected all tensors to be on {NAME}, but {op} got one on cpu.")


def _make(op, *args, **kwargs):
    return DeviceTensor(op(*args, **(kwargs | {"device": "cpu"})))


def _copy_from(source, target, non_blocking=False):
    _on_host(target).copy_(_on_host(source))
    return target


def on_simulated_device(scenario, *args):
    """Return `scenario(simulated_device, *args)`, run in a fork. The result must pickle."""
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this version of torch has no Python back ends")
    if torch.cuda.is_available() or torch.backends.mps.is_available():
        pytest.skip("this machine has a real accelerator")

    def on_device():
        # On autograd's device thread, an exception would abort the process.
        torch.autograd.set_multithreading_enabled(False)
        return scenario(SimulatedDevice(), *args)

    return in_fork(on_device)
