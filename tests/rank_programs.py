"""A cell that trains on several ranks, with gloo."""

SETUP = """
import torch.distributed as dist
import interruptible_kernel as ik
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler
torch.manual_seed(int(os.environ["CASE_SEED"]))
model = mlp()
"""
WRAPS = {
    "ddp": "net = DistributedDataParallel(model, bucket_cap_mb=0.0002)",
    "fsdp": """from torch.distributed.fsdp import fully_shard
fully_shard(model[0])
net = fully_shard(model)""",
}
CELL = """
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
{wrap}
opt = torch.optim.Adam(net.parameters(), 0.01)
sampler = DistributedSampler(train_set)
loader = DataLoader(train_set, 8, sampler=sampler)
seen = torch.zeros(1)
def report():
    if rank == 0 and "ddp" in {wrap!r}.lower():
        with torch.no_grad():
            for x, y in DataLoader(val_set, 8):
                model(x)
    dist.barrier()
for epoch in range({epochs}):
    sampler.set_epoch(epoch)
    if epoch:
        report()
    for x, y in loader:
        loss = learn(net, opt, x + 0.1 * torch.randn_like(x), y)
        seen += x.sum()
        {extra}
everyones = [None] * dist.get_world_size()
dist.all_gather_object(everyones, (rank, sampler.rank, sampler.num_replicas, seen.item(), torch.rand(1).item()))
dist.destroy_process_group()
"""
RESULT = "digest((model, opt, everyones))"


def cell(wrap="ddp", extra="pass", epochs=3):
    return CELL.format(wrap=WRAPS[wrap], extra=extra, epochs=epochs)


def undisturbed(kernel, ranks, code):
    kernel.must(SETUP)
    kernel.must(f"%%train plain --nproc {ranks}\n{code}")
    result, ticks = kernel.value(RESULT), kernel.ticks
    (kernel.folder / "ticks").unlink()
    kernel.must(SETUP)
    return result, ticks
