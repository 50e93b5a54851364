"""A GPU made of CPU tensors. Numbers are real, so whole runs work; only the device is a mock.

    with mock_gpu("cuda") as gpu: train.main([...])     # or "mps"
    gpu.waits                                           # {(file, line): host waits}

A storage is marked as being on the GPU. Every torch call is then held to a GPU's rules: no mixing with CPU tensors,
no .numpy(), no CPU generator, and on MPS no float64. It knows nothing of kernels, their rounding, or NCCL.
"""

import collections
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.torch_version import TorchVersion
from torch.utils._pytree import tree_leaves

READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__", "__repr__"}
WAITS = READS | {"nonzero", "unique", "equal", "allclose", "masked_select"}
UNCHECKED = {"_parse_to", "device", "_has_compatible_shallow_copy_type", "__set__", "backward", "untyped_storage"}


def on_gpu(x):
    return getattr(x.untyped_storage(), "on_gpu", False)


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


class MockGPU(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.device, self.waits, self.calls = torch.device(kind, 0), collections.Counter(), 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in UNCHECKED:
            return function(*args, **kwargs)
        inputs = tensors(args[:1] if name == "__deepcopy__" else (args, kwargs))
        gpu = any(map(on_gpu, inputs))
        if name == "__get__" and gpu:
            kind = self.device.type
            answers = {"device": self.device, "is_cpu": False, f"is_{kind}": True}
            if function.__self__.__name__ in answers:
                return answers[function.__self__.__name__]

        target = kwargs.get("device")
        if name == "to":
            target, dtype, *_ = torch._C._nn._parse_to(*args[1:], **{k: v for k, v in kwargs.items() if k != "copy"})
            target = self.device if any(map(on_gpu, inputs[1:])) else target
            args, kwargs = args[:1], {"dtype": dtype or args[0].dtype, "copy": kwargs.get("copy", False)}
        elif name in ("cpu", "cuda"):
            function, target = Tensor.to, name
        there = gpu if target is None else torch.device(target).type == self.device.type
        if there and "device" in kwargs:
            kwargs["device"] = "cpu"
        moves = name in ("to", "cpu", "cuda") and there != on_gpu(args[0])
        if moves:
            kwargs = {"dtype": kwargs.get("dtype", args[0].dtype), "copy": True}
        elif name in ("cpu", "cuda"):
            return args[0]

        indexing = name in ("__getitem__", "__setitem__")
        may_mix = name in ("to", "copy_") or (indexing and on_gpu(args[0]))
        if gpu and not may_mix and any(x.dim() and not on_gpu(x) for x in inputs):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device, found {self.device} and cpu")
        if gpu and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {self.device} tensor to numpy")
        if there and kwargs.get("generator") is not None:
            raise RuntimeError(f"{name}: expected a {self.device.type} generator, found cpu")

        result = function(*args, **kwargs)
        if name in ("as_tensor", "asarray") and inputs and there != gpu:
            result = result.clone()
        if name != "copy_":
            for x in tensors(result):
                x.untyped_storage().on_gpu = there
                if there and x.dtype == torch.float64 and self.device.type == "mps":
                    raise TypeError(f"{name}: MPS has no float64")

        upload = there and name in ("tensor", "new_tensor") and result.numel()
        by_mask = gpu and indexing and any(x.dtype == torch.bool for x in tensors(args[1]))
        indices = (args[1] if isinstance(args[1], tuple) else args[1:2]) if indexing else ()
        by_list = gpu and any(isinstance(x, list) for x in indices)
        if moves or upload or by_mask or by_list or (gpu and name in WAITS):
            caller = sys._getframe(1)
            self.waits[caller.f_code.co_filename.rpartition("/")[2], caller.f_lineno] += 1
        self.calls += there
        return result


@contextmanager
def mock_gpu(kind="cuda", *, bf16=False):
    """With bf16, the CPU's autocast stands in for CUDA's, which keeps more operations in fp32."""
    autocast = torch.autocast
    patches = {
        "torch.accelerator.current_stream": lambda: mock.Mock(is_capturing=lambda: False),
        "torch.backends.mps.is_available": lambda: kind == "mps",
        "torch.cuda.is_available": lambda: kind == "cuda",
        "torch.cuda.is_bf16_supported": lambda including_emulation=True: bf16 or including_emulation,
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch.cuda.set_device": lambda index: None,
        "torch.cuda.get_device_name": lambda: "Mock",
        "torch.cuda.get_device_capability": lambda device=None: (8, 0) if bf16 else (7, 5),
        "torch.__version__": max(torch.__version__, TorchVersion("2.14.0")) if kind == "mps" else torch.__version__,
        "torch.cuda.max_memory_allocated": lambda: 0,
        "torch.mps.driver_allocated_memory": lambda: 0,
        "torch.Event": lambda **options: mock.Mock(),
        "torch.autocast": lambda device_type, *args, **options: autocast("cpu", *args, **options),
    }
    with ExitStack() as stack:
        for name, replacement in patches.items():
            stack.enter_context(mock.patch(name, replacement))
        yield stack.enter_context(MockGPU(kind))
