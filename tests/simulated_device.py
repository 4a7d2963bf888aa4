"""A device that computes on the CPU and keeps CUDA's rules, so that code for a GPU can be tested without one.

It borrows torch's spare device type "lazy". Its tensors do not mix with the CPU's, and numpy cannot read them.
It says nothing of speed or of CUDA's kernels.
"""

import traceback
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

SIMULATED = torch.device("lazy", 0)

FACTORIES = (
    "empty empty_strided zeros ones full scalar_tensor arange linspace eye rand randn randint randperm"
)
CPU_SCALAR_OPERATIONS = (
    "add sub rsub mul div pow eq ne lt le gt ge where fill masked_fill bitwise_and bitwise_or"
)
CPU_INDEX_OPERATIONS = "index index_put _index_put_impl"
FLOAT_ONLY_OPERATIONS = "mm bmm mv dot addmm baddbmm addmv"
SYNCHRONIZING_OPERATIONS = (
    "_local_scalar_dense equal allclose nonzero masked_select bincount _unique2 unique_dim unique_consecutive "
    "repeat_interleave _linalg_check_errors _linalg_eigh _linalg_svd"
)


class SimulatedTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, cpu_tensor):
        layout = {
            "strides": cpu_tensor.stride(),
            "storage_offset": cpu_tensor.storage_offset(),
            "dtype": cpu_tensor.dtype,
        }
        tensor = Tensor._make_wrapper_subclass(cls, cpu_tensor.shape, device=SIMULATED, **layout)
        tensor.cpu_tensor = cpu_tensor
        return tensor

    def __repr__(self):
        return f"SimulatedTensor({self.cpu_tensor})"

    def __format__(self, format_spec):
        return format(self.cpu(), format_spec)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert a device tensor to numpy. Copy it to the host first.")
        return self.detach().cpu().numpy(force=True)

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, *args, **kwargs or {})


@contextmanager
def simulate_device():
    """Inside, `SIMULATED` works wherever torch takes a device."""
    foreach = "torch.utils._foreach_utils._get_foreach_kernels_supported_devices"
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch(foreach, return_value=[SIMULATED.type, "cuda"]),
    ):
        for name in [*FACTORIES.split(), "fft_fftfreq", "fft_rfftfreq"]:
            packet = getattr(torch.ops.aten, name)
            for operation in (getattr(packet, overload) for overload in packet.overloads()):
                if "device" in _get_argument_names(operation):
                    library.impl(operation, partial(_dispatch, operation), "Lazy")
        # `torch.tensor` reads and copies its values with subclasses switched off.
        library.impl("_local_scalar_dense", lambda tensor: tensor.cpu_tensor.item(), "Lazy")
        library.impl(
            "_copy_from",
            lambda source, destination, non_blocking=False: (
                destination.cpu_tensor.copy_(source),
                destination,
            )[1],
            "Lazy",
        )
        yield SIMULATED


class _DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or it imports the compiler, which takes seconds


class CpuRandomMode(_DispatchMode):
    """Gives any device the CPU's random numbers, so that its results can be compared closely."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        options = kwargs or {}
        # Not the tag `nondeterministic_seeded`, which cuDNN's LSTM has too.
        is_random = _get_name(operation).startswith("rand") or "generator" in _get_argument_names(operation)
        if not is_random or options.get("generator"):
            return operation(*args, **options)
        devices = [options.get("device"), *(arg.device for arg in args if isinstance(arg, Tensor))]
        other_devices = [device for device in devices if device is not None and device.type != "cpu"]
        if not other_devices:
            return operation(*args, **options)
        sample = operation(
            *_map_tensors(Tensor.cpu, args), **options | ({"device": "cpu"} if "device" in options else {})
        )
        return args[0].copy_(sample) if operation._schema.is_mutable else sample.to(other_devices[0])


class HostReadRecorder(_DispatchMode):
    """Lists the lines of plantppl at which the host waits for a value from a device, simulated or real."""

    def __init__(self):
        super().__init__()
        self.lines = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if _is_host_read(operation, args, result):
            package_frames = [
                frame for frame in traceback.extract_stack() if "plantppl" in Path(frame.filename).parts
            ]
            self.lines.append(
                f"{Path(package_frames[-1].filename).name}:{package_frames[-1].lineno}"
                if package_frames
                else "elsewhere"
            )
        return result


def _is_host_read(operation, args, result):
    name, is_on_device = _get_name(operation), [isinstance(arg, Tensor) and not arg.is_cpu for arg in args]
    if name in ("_to_copy", "copy"):
        return any(is_on_device) and result.is_cpu
    if (
        name in CPU_INDEX_OPERATIONS.split()
    ):  # the host must count what a mask picks, unless one number fills it
        masked = any(
            index is not None and index.dtype == torch.bool and not index.is_cpu for index in args[1]
        )
        return masked and (name == "index" or args[2].ndim > 0)
    if name == "normal":  # it checks that a tensor of sds is positive
        return any(is_on_device[1:2])
    return name in SYNCHRONIZING_OPERATIONS.split() and any(is_on_device)


@cache
def _get_argument_names(operation):
    return {argument.name for argument in operation._schema.arguments}


def _get_name(operation):
    return operation._opname.removesuffix("_")


def _map_tensors(function, value):
    if isinstance(value, list | tuple):
        return (
            [_map_tensors(function, item) for item in value]
            if isinstance(value, list)
            else (*_map_tensors(function, [*value]),)
        )
    return function(value) if isinstance(value, Tensor) else value


def _dispatch(operation, *args, **options):
    wrappers, cpu_tensors = {}, []

    def unwrap(tensor):
        cpu_tensor = getattr(tensor, "cpu_tensor", tensor)
        wrappers[id(cpu_tensor)] = tensor
        if cpu_tensor is tensor:
            cpu_tensors.append(tensor)
        return cpu_tensor

    cpu_args, cpu_options = (
        _map_tensors(unwrap, args),
        {name: _map_tensors(unwrap, value) for name, value in options.items()},
    )
    _check_cuda_rules(operation, args, options, cpu_tensors)
    destination = options.get("device")
    if destination is not None:
        cpu_options["device"] = torch.device("cpu")
    if operation is torch.ops.aten._conj.default:  # torch ignores a lazy conjugate down here
        operation = torch.ops.aten.conj_physical.default
    result = operation(*cpu_args, **cpu_options)

    def wrap(cpu_tensor):
        tensor = wrappers.get(id(cpu_tensor)) if operation._schema.is_mutable else None
        if tensor is None:
            return (
                cpu_tensor
                if destination is not None and destination.type == "cpu"
                else SimulatedTensor(cpu_tensor)
            )
        if tensor.shape != cpu_tensor.shape or tensor.stride() != cpu_tensor.stride():  # as after `squeeze_`
            with torch._C._DisableTorchDispatch():
                torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
                    torch._C.DispatchKeySet(torch._C.DispatchKey.Meta),
                    *(
                        tensor,
                        tensor.untyped_storage(),
                        cpu_tensor.storage_offset(),
                        cpu_tensor.shape,
                        cpu_tensor.stride(),
                    ),
                )
        return tensor

    return _map_tensors(wrap, result)


def _check_cuda_rules(operation, args, options, cpu_tensors):
    name = _get_name(operation)
    if options.get("generator") is not None:
        raise RuntimeError(f"{operation} got the CPU's generator for a tensor on the device.")
    if name in FLOAT_ONLY_OPERATIONS.split() and not (args[0].is_floating_point() or args[0].is_complex()):
        raise RuntimeError(f"CUDA has no {operation} for {args[0].dtype}.")
    if not cpu_tensors or name in ("copy", "_to_copy"):
        return
    if name in CPU_INDEX_OPERATIONS.split() and not args[0].is_cpu:
        cpu_tensors = [tensor for tensor in args[2:3] if tensor.is_cpu and tensor.ndim]
    elif name in CPU_SCALAR_OPERATIONS.split() and not (operation._schema.is_mutable and args[0].is_cpu):
        cpu_tensors = [tensor for tensor in cpu_tensors if tensor.ndim]
    if cpu_tensors:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {operation} got one of shape "
            f"{tuple(cpu_tensors[0].shape)} on the CPU."
        )
