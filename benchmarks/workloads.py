"""The first cell of the benchmark's kernel: the models, and the measurements that are taken inside it."""

import ctypes
import gc
import importlib.util
import itertools
import mmap
import os
import random  # noqa: F401
import shutil
import time
import warnings

import psutil
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import interruptible_kernel as ik

warnings.simplefilter("ignore")
torch.set_num_threads(1)


def make_model(width, batch):
    global model, opt, loader
    hidden = [nn.Linear(width, width), nn.ReLU()] * (width > 100)
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), *hidden, nn.Linear(width, 10))
    opt = torch.optim.SGD(model.parameters(), 0.01)
    count = 400 if width < 100 else 100
    loader = DataLoader(TensorDataset(torch.randn(count * batch, 64), torch.randint(10, [count * batch])), batch)
    loader = list(loader) if width < 100 else loader
    return count


def has_lightning():
    return bool(importlib.util.find_spec("lightning"))


def lightning_step():
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch, _):
            return F.cross_entropy(model(batch[0]), batch[1])

        def configure_optimizers(self):
            return opt

    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    began = time.perf_counter()
    trainer.fit(Module(), DataLoader(loader, None))
    return (time.perf_counter() - began) / len(loader)


def memory():
    return psutil.Process().memory_info().rss


def forget_the_peak():
    for name in ("many", "history", "big"):
        globals().pop(name, None)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    return memory()


def peak_memory():
    with open("/proc/self/status") as file:
        return next(1024 * int(line.split()[1]) for line in file if line.startswith("VmHWM"))


def make_large_state():
    global large, large_opt, memory_before, inputs
    large = nn.ModuleList(nn.Linear(830, 830) for _ in range(72))
    large_opt = torch.optim.AdamW(large.parameters())
    sum(p.sum() for p in large.parameters()).backward()
    large_opt.step()
    large_opt.zero_grad()
    inputs = torch.randn(128, 830)
    gc.collect()
    memory_before = memory()
    return sum(tensor.nbytes for tensor in flat_state().values())


def drop_large_state():
    for name in ("large", "large_opt"):
        del globals()[name]
    os.bench = {"ends": []}


os.bench = {"ends": []}  # out of a checkpoint's reach


def large_step():
    """A few milliseconds of work on a small part of a large state."""
    large[0](inputs).square().mean().backward()
    large_opt.step()
    large_opt.zero_grad()
    os.bench["ends"].append(time.perf_counter())


def flat_state():
    states = {f"{n}.{key}": value for n, state in enumerate(large_opt.state.values()) for key, value in state.items()}
    return dict(large.state_dict()) | states


def _periodic_checkpoint():
    """The ends of the steps from just before a periodic checkpoint until it is on disk."""
    session, ends = ik.get()._runner, os.bench["ends"]
    session.resume()
    session.saver.wait()
    time.sleep(0.1)
    before, first = session.control.checkpoint, len(ends) - 1
    session.saver.schedule.due_time, session.control.attention = 0, True
    while session.control.checkpoint is before:
        time.sleep(0.02)
    return [after - earlier for earlier, after in itertools.pairwise(ends[first:])]


def periodic_stall():
    return max(_periodic_checkpoint()) - step_time(False)


def step_time(during_a_write):
    if during_a_write:
        gaps = _periodic_checkpoint()
        gaps = gaps[gaps.index(max(gaps)) + 1 :]
        return sum(gaps) / len(gaps)
    ends = os.bench["ends"]
    ik.get().resume()
    ik.get()._runner.saver.wait()
    time.sleep(0.4)
    return (ends[-1] - ends[-21]) / 20


def pause_time():
    ik.get().resume()
    ik.get()._runner.saver.wait()
    os.sync()  # as for the peers: the disk has finished with the files that were deleted
    time.sleep(0.1)
    ik.get().pause()
    return time.perf_counter() - os.bench["ends"][-1]


def _buffer():
    if "buffer" not in os.bench:
        buffer = os.bench["buffer"] = mmap.mmap(-1, sum(t.nbytes for t in flat_state().values()) // 4096 * 4096 + 4096)
        buffer.write(bytes(len(buffer)))
    return os.bench["buffer"]


def _memcpy(state):
    address = ctypes.addressof(ctypes.c_char.from_buffer(_buffer()))
    for tensor in state.values():
        ctypes.memmove(address, tensor.data_ptr(), tensor.nbytes)
        address += tensor.nbytes


def _save_and_sync(state):
    with open("peer/file", "wb") as file:
        torch.save(state, file)
        os.fsync(file.fileno())


def _raw_write(state):
    descriptor = os.open("peer/file", os.O_WRONLY | os.O_CREAT | getattr(os, "O_DIRECT", 0))
    os.write(descriptor, _buffer())
    os.fsync(descriptor)
    os.close(descriptor)


def _safetensors(state):
    from safetensors.torch import save_file

    save_file(state, "peer/file")


def _async_save(state, reuse=False):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    if reuse and "stager" not in os.bench:
        os.bench["stager"] = DefaultStager(StagingOptions(False, False, False, False))
    return dcp.async_save(
        state, checkpoint_id="peer/dcp", no_dist=True, async_stager=os.bench["stager"] if reuse else None
    )


PEERS = {
    "memcpy": _memcpy,
    "torch.save": lambda state: torch.save(state, "peer/file"),
    "safetensors": _safetensors,
    "async_save": _async_save,
    "async_save, reused stager": lambda state: _async_save(state, reuse=True),
}
DURABLE = {"torch.save with fsync": _save_and_sync, "raw direct write": _raw_write}


def peer(name):
    ik.get().pause()
    ik.get()._runner.saver.wait()
    os.makedirs("peer", exist_ok=True)
    state, _ = flat_state(), _buffer()
    began = time.perf_counter()
    pending = (PEERS | DURABLE)[name](state)
    took = time.perf_counter() - began
    if pending:
        pending.result()
    shutil.rmtree("peer")
    os.sync()
    return took
