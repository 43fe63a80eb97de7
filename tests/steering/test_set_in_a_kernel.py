"""`%train set` and `--set` in a real kernel: in a thread, in a child process, and on ranks."""

import pytest

SETUP = """
import torch.distributed as dist
import interruptible_kernel as ik
opt = torch.optim.SGD(model.parameters(), 0.1)
sched = torch.optim.lr_scheduler.LambdaLR(opt, lambda n: 1)
def note_the_rate(*_):
    with open(f"rates-{os.environ.get('RANK', 0)}", "a") as file:
        print(opt.param_groups[0]["lr"], file=file)
opt.register_step_post_hook(note_the_rate);
"""
CELL = "for it in range(10**6):\n    learn(model, opt, X, Y)\n    {}\n"


def rates(kernel, rank):
    return [round(float(line), 9) for line in (kernel.folder / f"rates-{rank}").read_text().split()]


@pytest.mark.parametrize(
    ("flags", "line"),
    [("", "sched.step()"), ("--isolate", "opt.param_groups[0]['lr'] = 0.1"), ("--nproc 2", "sched.step()")],
    ids=["thread", "isolate", "ranks"],
)
def test_a_set_reaches_every_process_at_the_step_that_it_names(kernel, flags, line):
    cell, starts = CELL.format(line), {0.1: 1}

    def note(rate, said):
        starts[rate] = int(said.split("From step ")[1].split(":")[0].replace(",", ""))
        kernel.until_ticks(6)

    kernel.must(SETUP)
    kernel.must(f"%%train --background {flags}\n{cell}")
    kernel.until_ticks(6)
    assert "Did you mean `lr`" in kernel.fails("%train set lrr=0.5")
    note(0.05, kernel.must("%train set lr = 0.05"))
    kernel.must("%train pause")
    said = kernel.must("%train set lr=0.02")
    kernel.must("%train resume --background")
    note(0.02, said)
    kernel.must("%train stop")
    assert "Cannot resume with this `--set`" in kernel.fails(f"%%train --resume {flags} --set betas=(0.5,0.9)\n{cell}")
    request = kernel.send(f"%%train --resume --background {flags} --set lr=0.01\n{cell}").until_said("is now 0.01")
    note(0.01, request.text)
    assert (": exact." in request.text, "overrid" in request.text) == (True, False)
    kernel.must("%train stop")
    request = kernel.send("%train resume --background").until_said("is not set again")
    assert (": exact." in request.text, "overrid" in request.text) == (True, False)
    kernel.until_ticks(6)
    kernel.must("%train stop")
    steps = range(1, kernel.value("ik.get().step") + 1)
    expected = [min(rate for rate, start in starts.items() if start <= step) for step in steps]
    for rank in range(1 + ("nproc" in flags)):
        assert rates(kernel, rank) == expected


def test_a_retry_neither_loses_a_set_nor_repeats_it(kernel):
    kernel.must(SETUP.replace("lambda n: 1", "lambda n: 0.5**n"))
    crash = """sched.step()
    if it == 1: ik.get().save()
    if it == 3 and not os.path.exists('died'): open('died', 'w'); os._exit(1)"""
    kernel.must("%%train --isolate --retries 1 --resume --set lr=0.4\n" + CELL.format(crash).replace("10**6", "5"))
    assert rates(kernel, 0) == [0.4, 0.2, 0.1, 0.05, 0.1, 0.05, 0.025]
