"""Finish and more epochs through the verb, the button and the method: in a thread, a child process and ranks."""

import pytest
import rank_programs
from kernel import SETUP, loop

PLACES = pytest.mark.parametrize("flag", ["", "--isolate"], ids=["thread", "isolated"])
START = "import interruptible_kernel as ik\ntorch.manual_seed(0)\nEPOCHS, log = 2, []" + SETUP
AT_THE_EIGHTH = "if len(log) == 8: {}"


def cell(extra, epochs="EPOCHS"):
    return loop(epochs, f"log.append(loss)\n        {extra}") + "    ends = len(log)\n"


@PLACES
def test_the_button_lets_the_cell_succeed_and_the_next_one_run(kernel, flag):
    kernel.must(START)
    training = kernel.start(f"%%train {flag}\n{cell('pass', 10**6)}after = len(log)")
    queued = kernel.send("print('queued', after == ends == ik.get().step)")
    kernel.until_ticks()
    kernel.click("Finish")
    assert (training.status, queued.status) == ("ok", "ok")
    assert "Finished early, by request" in training.text
    assert "queued True" in queued.text


@PLACES
def test_the_method_and_the_verb_equal_a_break(kernel, flag):
    kernel.must(f"{START}{cell(AT_THE_EIGHTH.format('break'))}")
    expected = kernel.value("digest((model, opt, log, ends))")
    kernel.must(START)
    kernel.must(f"%%train {flag}\n{cell(AT_THE_EIGHTH.format('ik.get().finish()'), 9)}")
    assert kernel.value("digest((model, opt, log, ends))") == expected
    kernel.must(START)
    kernel.must(f"%%train {flag} --background\n{cell(AT_THE_EIGHTH.format('ik.get().pause()'), 9)}")
    kernel.until_state("paused")
    assert "Finished early, by request, after 8 steps" in kernel.must("%train finish")
    assert kernel.value("digest((model, opt, log, ends))") == expected


@pytest.mark.parametrize("length", ["EPOCHS", "cfg['epochs']"])
def test_more_epochs_reach_a_child_process_and_a_later_resume(kernel, length):
    start, code = (
        f"{START}cfg = dict(epochs=2)\n",
        cell("{8: ik.get().pause, 15: ik.get().stop}.get(len(log), int)()", length),
    )
    kernel.must(f"{start}{cell('pass', 3)}")
    expected = kernel.value("digest((model, opt, log))")
    kernel.must(start)
    kernel.must(f"%%train --isolate --background\n{code}")
    kernel.until_state("paused")
    kernel.must(f"{length} = 3")
    assert "now has 3 passes instead of 2" in kernel.fails("%train resume")
    said = kernel.must("%train resume")
    assert (": exact." in said, "is now" in said) == (True, False)
    assert kernel.value("digest((model, opt, log))") == expected


def test_ranks_take_more_epochs_and_finish_at_the_same_step(kernel):
    asks = "rank and {(0, 1): ik.get().pause, (EPOCHS // 2, 1): ik.get().finish}.get((epoch, count), int)()"
    slow = "time.sleep(0.3 * bool(ik.get()._control.wanted))"  # or the run might end before the ranks have agreed
    code = rank_programs.cell(extra=f"count += 1; {asks}; {slow}", epochs="EPOCHS")
    code = code.replace("    sampler.set_epoch(epoch)", "    sampler.set_epoch(epoch); count = 0")
    kernel.must(rank_programs.SETUP + "EPOCHS = 6")
    kernel.must(f"%%train --nproc 2 --background\n{code}")
    kernel.until_state("paused")
    kernel.must("EPOCHS = 14")
    said = kernel.must("%train resume")
    assert ("now has 14 passes instead of 6" in said, "Finished early" in said) == (True, True)
    result, (epochs, steps) = kernel.value(rank_programs.RESULT), kernel.value("epoch, ik.get().step")
    assert 7 <= epochs < 13
    assert "had finished early" in kernel.must(f"%%train --nproc 2 --resume\n{code}")
    plain = rank_programs.cell(extra=f"if (done := done + 1) == {steps}: break", epochs=epochs + 1)
    assert rank_programs.undisturbed(kernel, 2, f"done = 0{plain}")[0] == result
