"""Rewind, the best checkpoint and unattended runs, in a thread, a child process and ranks."""

import re

import pytest
from kernel import loop

WHERE = pytest.mark.parametrize("where", ["", "--isolate", "--nproc 2"], ids=["thread", "child", "ranks"])
# Only the first rank evaluates, and its third epoch is the best.
VALIDATED = loop(5) + (
    "    if os.environ.get('RANK', '0') == '0':\n"
    "        seen.append(digest(model))\n"
    "        val_loss = [5, 3, 1, 2, 4][epoch]\n"
)
# The weights are ruined in step 14, unless the rate has been lowered.
FRAGILE = loop(
    4, "model[4].weight.data.mul_(math.nan if next(count) == 13 and opt.param_groups[0]['lr'] > 5e-4 else 1)"
)


@WHERE
def test_the_best_loads_and_a_rewind_with_no_change_repeats_the_same_bits(where, kernel):
    kernel.must("seen = []")
    said = kernel.must(f"%%train {where} --best val_loss --every 1epoch\n{VALIDATED}")
    end, seen = kernel.value("digest((model, opt)), seen")
    assert "Best: val_loss 1 at step 18. To use those weights: `%train load best`" in said
    assert "Its val_loss was 1" in kernel.must("%train load best --only model")
    assert kernel.value("digest(model), ik.get().best.name") == (seen[2], "step-000018.pt")
    request = kernel.run("%train rewind 20")
    assert (request.status, "step-000018.pt: exact" in request.text) == ("ok", True), request.text
    assert kernel.value("digest((model, opt)), seen") == (end, seen)
    assert "ik-abandoned" in str(request.of_kind("update_display_data"))
    rows = kernel.value("[(row['from_step'], row['step'], row['best'].parent.name) for row in ik.attempts()]")
    assert rows == [(None, 30, "attempt-001"), (18, 30, "attempt-001")]


@WHERE
def test_a_nan_pauses_the_run_and_its_advice_leads_to_a_sound_end(where, kernel):
    cell = kernel.start(f"%%train {where} --on-nan pause --every 1epoch\ncount = itertools.count()\n{FRAGILE}")
    queued = kernel.send("print('published')")
    assert (cell.status, queued.status, kernel.value("str(ik.get().state)")) == ("error", "aborted", "paused")
    advice = re.search(r"`(%train rewind.*?)`", cell.text)[1]
    assert advice == "%train rewind 12 --set lr=0.0001"
    assert "Finished 24 steps" in kernel.must(advice)
    assert kernel.value("[(row['state'], row['lr']) for row in ik.attempts()]") == [
        ("diverged", 1e-3),
        ("finished", 1e-4),
    ]
    assert kernel.value("model[4].weight.isfinite().all().item()")
    assert "attempt-1 (diverged)" in str(kernel.run("%train compare").of_kind("display_data"))


@pytest.mark.parametrize("where", ["", "--nproc 2"], ids=["thread", "ranks"])
def test_for_stops_with_a_checkpoint_and_a_resume_gets_the_same_time_again(where, kernel):
    said = kernel.fails(f"%%train {where} --for 0.5s\n{loop()}")
    step = kernel.value("ik.load(ik.get().checkpoint)['step']")
    assert ("the time of `--for` is up" in said, kernel.value("ik.get().step")) == (True, step)
    assert "the time of `--for` is up" in kernel.fails("%train resume")
    assert kernel.value("ik.get().step") > step


def test_a_running_run_goes_back_one_checkpoint_at_a_time_whatever_it_keeps(kernel):
    kernel.must(f"%%train --background --every off --keep 1\n{loop()}")
    kernel.until_ticks()
    first = kernel.value("ik.load(ik.get().save())['step']")
    kernel.until_ticks()
    kernel.run("%train rewind --background").until_said(f"step-{first:06}.pt: exact")
    kernel.until_ticks()
    kernel.must("%train pause")
    kernel.run("%train rewind --background").until_said(f"step-{first:06}.pt: exact")
    assert kernel.value("[row['from_step'] for row in ik.attempts()]") == [None, first, first]


def test_bad_input_gets_the_choices_and_changes_nothing(kernel):
    kernel.must("import interruptible_kernel as ik")
    kernel.must(f"%%train --background --every 1epoch\n{loop(9, 'ik.get().pause() if epoch == 2 else None')}")
    kernel.until_state("paused")
    state = "digest((model, opt)), str(ik.get().state), ik.get().step, len(ik.attempts())"
    before = kernel.value(state)
    for line, choices in {
        "%train rewind 3": "steps 6, 12 and 13",
        "%train rewind best": "--best val_loss",
        "%train rewind attempt-7": "`attempt-1`",
        "%train rewind train yesterday": "`best`, a step, `attempt-2`",
        "%train rewind 6 --set momentun=0.9": "`weight_decay`",
        "%train load --only modle": "`model`",
        "%train compare other": "This notebook has `train`",
        f"%%train --from 3\n{loop()}": "steps 6, 12 and 13",
        f"%%train --best val_los\n{loop()}    val_loss = 1": "`val_loss`",
        f"%%train --best gap\n{loop()}    gap = 1": "--best min:gap",
        f"%%train --for ever\n{loop()}": "`20m`",
        f"%%train --on-nan stop\n{loop()}": "`warn` or `pause`",
        f"%%train --keep some\n{loop()}": "--keep all",
        f"%%train --every 0epochs\n{loop()}": "`1epoch`",
    }.items():
        said = kernel.fails(line)
        assert (choices in said, len(said) < 300, kernel.value(state)) == (True, True, before), said


def test_a_rewind_over_an_earlier_set_raises_no_alarm_and_a_refused_one_leaves_the_run_as_it_was(kernel):
    kernel.must("import interruptible_kernel as ik; open('pause', 'w').close()")
    kernel.must(
        f"%%train --background --every 1epoch\n{loop(3)}    if epoch == 1 and os.path.exists('pause'): ik.get().pause()"
    )
    kernel.until_state("paused")
    kernel.must("os.remove('pause')\n%train set lr=0.1\n%train resume")
    weights = kernel.value("digest(model)")
    assert "`weight_decay`" in kernel.fails("%train rewind 6 --set nothing=1")
    assert kernel.value("digest(model), str(ik.get().state), len(ik.attempts())") == (weights, "finished", 1)
    said = kernel.must("%train rewind 6")
    assert ("the 6 steps repeated" in said, kernel.value("ik.get().verdict")) == (True, "exact")


def test_each_rewind_to_a_step_starts_from_how_that_was_first(kernel):
    kernel.must(f"%%train --every 1epoch\n{loop(2)}")
    first = kernel.value("digest((model, opt))")
    kernel.must("%train rewind 6 --set lr=0.1")
    kernel.must("%train rewind 6")
    assert kernel.value("digest((model, opt))") == first


@pytest.mark.parametrize("where", ["", "--isolate"], ids=["thread", "child"])
def test_finish_runs_the_rest_of_a_stopped_cell(where, kernel):
    stop = "if ik.get().step == 8: ik.get().stop()"
    kernel.must("import interruptible_kernel as ik")
    kernel.fails(f"%%train {where}\n{loop(extra=stop)}print('the rest')")
    step = kernel.value("ik.get().step")
    assert "the rest" in kernel.must("%train finish")
    assert kernel.value("ik.get().step") - step in (0, 1)
