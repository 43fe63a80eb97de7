"""Loops that use what only a real CUDA device has: cuDNN, streams, graphs, compiled kernels and a queue of work."""

from lab import Case

IMAGES = """
torch.use_deterministic_algorithms(True, warn_only=True)
images = TensorDataset(X.repeat(1, 96).view(128, 3, 16, 16)[:96], Y[:96])
def convnet():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout2d(0.1), nn.Conv2d(16, 8, 3, 2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(288, 3)).to(device)
model = convnet()
opt = torch.optim.AdamW(model.parameters())
loader = DataLoader(images, 24, shuffle=True, pin_memory=True)
"""
LOOP = """
for epoch in range(3):
    for x, y in loader:
        loss = F.cross_entropy(model(x.cuda(non_blocking=True)), y.cuda(non_blocking=True))
        opt.zero_grad()
        loss.backward()
        tick()
        opt.step()
"""
WITH_WORKERS = IMAGES.replace("pin_memory=True", "pin_memory=True, num_workers=2")
CAPTURE = """
opt = torch.optim.Adam(model.parameters(), capturable=True)
fixed_x, fixed_y = torch.zeros(24, 3, 16, 16, device=device), torch.zeros(24, dtype=torch.long, device=device)
def work():
    loss = F.cross_entropy(model(fixed_x), fixed_y)
    loss.backward()
    opt.step()
    return loss
side = torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    for _ in range(3):
        opt.zero_grad()
        work()
torch.cuda.current_stream().wait_stream(side)
graph = torch.cuda.CUDAGraph()
opt.zero_grad()
with torch.cuda.graph(graph):
    fixed_loss = work()
"""
REPLAY = """
for epoch in range(3):
    for x, y in loader:
        fixed_x.copy_(x)
        fixed_y.copy_(y)
        graph.replay()
        tick()
"""
PROGRAMS = [
    Case("cudnn_with_pinning_workers", WITH_WORKERS, LOOP, "model, opt"),
    Case(
        "channels_last_with_persistent_workers",
        WITH_WORKERS.replace("=2)", "=2, persistent_workers=True)") + "model.to(memory_format=torch.channels_last)",
        LOOP,
        "model, opt",
    ),
    Case("device_far_behind", IMAGES, LOOP.replace("tick()", "tick(); torch.cuda._sleep(10**8)"), "model, opt"),
    Case(
        "attention_in_bfloat16_with_recomputation",
        """
from torch.utils.checkpoint import checkpoint
torch.use_deterministic_algorithms(True)
model = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).to(device)
opt = torch.optim.AdamW(model.parameters(), fused=True)
""",
        """
for step in range(12):
    with torch.autocast("cuda", torch.bfloat16):
        loss = checkpoint(model, torch.randn(4, 32, 64, device=device), use_reentrant=False)[..., 0].square().mean()
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    tick()
    opt.step()
""",
        "model, opt",
    ),
    Case(
        "prefetching_on_a_second_stream",
        IMAGES
        + """
class Prefetcher:
    def __init__(self, loader):
        self.batches, self.stream = iter(loader), torch.cuda.Stream()
        self.preload()

    def preload(self):
        self.batch = next(self.batches, None)
        if self.batch is not None:
            with torch.cuda.stream(self.stream):
                self.batch = [part.cuda(non_blocking=True) for part in self.batch]

    def next(self):
        torch.cuda.current_stream().wait_stream(self.stream)
        batch = self.batch
        for part in batch or ():
            part.record_stream(torch.cuda.current_stream())
        self.preload()
        return batch
""",
        """
for epoch in range(3):
    prefetcher = Prefetcher(loader)
    batch = prefetcher.next()
    while batch is not None:
        learn(model, opt, *batch)
        batch = prefetcher.next()
""",
        "model, opt",
    ),
    Case(
        "trained_on_a_second_stream",
        IMAGES + "side = torch.cuda.Stream()\ntorch.cuda.synchronize()",
        "with torch.cuda.stream(side):"
        + LOOP.replace("tick()", "tick(); torch.cuda._sleep(10**7)").replace("\n", "\n    ")
        + "torch.cuda.synchronize()",
        "model, opt",
    ),
    Case(
        "timed_with_events",
        IMAGES + "start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)",
        "start.record()" + LOOP + "    end.record()\n    end.synchronize()\n    print(start.elapsed_time(end))",
        "model, opt",
    ),
    Case("graph_captured_in_the_set_up", IMAGES + CAPTURE, REPLAY, "model, opt"),
    Case("graph_captured_in_the_cell", IMAGES, CAPTURE + REPLAY, "model, opt"),
    Case(
        "graphed_callable",
        IMAGES + "model = torch.cuda.make_graphed_callables(model, (torch.zeros(24, 3, 16, 16, device=device),))",
        LOOP,
        "model, opt",
    ),
    Case("compiled", IMAGES + "torch.compiler.reset()\nmodel = torch.compile(model)", LOOP, "model, opt"),
    Case(
        "compiled_into_graphs",
        IMAGES + "torch.compiler.reset()\nmodel = torch.compile(model, mode='reduce-overhead')",
        LOOP,
        "model, opt",
    ),
]
