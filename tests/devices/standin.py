"""An accelerator for machines that have none: `import standin`, then use the devices "standin:0" and "standin:1".

It is a PrivateUse1 backend, compiled on first import (g++ and ninja; kept in $STANDIN_BUILD). The import changes torch
for the whole process. Arithmetic is the CPU's, so runs repeat bit for bit. As on a GPU, each device has its own
generator, `.numpy()` and mixed devices raise, reading `data_ptr()` from the host crashes, the current device belongs to
the thread, and memory can be pinned. Nothing is asynchronous, and there are no streams. It needs torch 2.13 or later.

    counts()              since the last call: blocking reads, waits, bytes read, and bytes allocated now and at most
    threads()             since the last call: the native ids of the threads that have touched a device
    poison(True)          every later operation fails, as after a device-side assert
    in_place              whether `Module.to` keeps the parameters, as on CUDA, or makes new ones
    hide_addresses(True)  data_ptr() of new tensors is the address of a small object, as on Apple's GPUs
"""

import os
import tempfile
import types
from pathlib import Path

import torch
from torch.utils import cpp_extension

_folder = Path(os.environ.get("STANDIN_BUILD") or tempfile.gettempdir(), f"train-standin-{torch.__version__}")
_folder.mkdir(parents=True, exist_ok=True)
torch.utils.rename_privateuse1_backend("standin")
_module = types.ModuleType("torch.standin")
torch._register_device_module("standin", _module)
cpp_extension.load(
    "standin_c",
    [str(Path(__file__).with_suffix(".cpp"))],
    extra_cflags=["-O0"],
    build_directory=str(_folder),
    is_python_module=False,
)
poison, threads, hide_addresses = torch.ops.standin.poison, torch.ops.standin.threads, torch.ops.standin.hide_addresses


def counts():
    return dict(zip(("reads", "waits", "read_bytes", "allocated", "peak"), torch.ops.standin.counts(), strict=True))


def _index(device):
    index = device if isinstance(device, int) else torch.device(device or "standin").index
    return torch.ops.standin.current(-1) if index is None or index < 0 else index


class _Device:
    def __init__(self, device):
        self._index = _index(device)

    def __enter__(self):
        self._before = _index(None)
        torch.ops.standin.current(self._index)

    def __exit__(self, *_):
        torch.ops.standin.current(self._before)


vars(_module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    _is_in_bad_fork=lambda: False,
    device_count=lambda: 2,
    current_device=lambda: _index(None),
    set_device=lambda device: torch.ops.standin.current(_index(device)),
    device=_Device,
    get_device_name=lambda device=None: "Stand-in",
    get_device_properties=lambda device=None: types.SimpleNamespace(total_memory=2**34),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    manual_seed_all=lambda seed: [one.manual_seed(seed) for one in _module.default_generators],
    get_rng_state=lambda device=None: _module.default_generators[_index(device)].get_state(),
    set_rng_state=lambda state, device=None: _module.default_generators[_index(device)].set_state(state),
)
_module.default_generators = tuple(map(torch.ops.standin.generator, range(2)))
_module.manual_seed_all(torch.initial_seed())  # a GPU, too, takes a seed from before its start
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)

# Convolutions and recurrent cells have no kernel that the fallback could find.
_library = torch.library.Library("aten", "IMPL")
_library.impl(
    "convolution_overrideable",
    lambda x, w, b, *rest: torch.convolution(x.cpu(), w.cpu(), b if b is None else b.cpu(), *rest).to(x.device),
    "PrivateUse1",
)
_library.impl(
    "convolution_backward_overrideable",
    lambda g, x, w, *rest: tuple(
        part if part is None else part.to(x.device)
        for part in torch.ops.aten.convolution_backward(g.cpu(), x.cpu(), w.cpu(), [w.shape[0]], *rest)
    ),
    "PrivateUse1",
)

in_place = True
for _key in ("PrivateUse1", "AutogradPrivateUse1"):
    _library.impl(
        "_has_compatible_shallow_copy_type",
        lambda first, second: first.layout == second.layout and (in_place or first.is_cpu == second.is_cpu),
        _key,
    )


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    let_in, keep, new, let_out = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + let_in.sigmoid() * new.tanh()
    return let_out.sigmoid() * cell.tanh(), cell, gates


_library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
