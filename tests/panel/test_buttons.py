"""The panel's messages, against a real kernel of each supported version."""

import pytest
from kernel import loop

pytestmark = [pytest.mark.kernel, pytest.mark.core]


def enabled(kernel):
    names = ("Pause", "Resume", "Stop", "Save", "Background", "Force")
    return [name for name in names if kernel.offers(name)]


def test_buttons_work_while_the_cell_waits_with_cells_queued(kernel):
    cell, queued = kernel.start("%%train --every off\n" + loop()), kernel.send("pass")
    kernel.until_ticks()
    kernel.click("Save")
    kernel.until(lambda: list(kernel.folder.rglob("*.pt")))
    kernel.click("Pause")
    cell.until_said("Paused at")
    kernel.until(lambda: enabled(kernel) == ["Resume", "Stop", "Save", "Background"])
    assert not cell.is_done
    kernel.click("Resume")
    kernel.until_ticks()
    kernel.click("Stop")
    assert (cell.status, queued.status) == ("error", "aborted")
    assert "Stopped at" in cell.text
    assert enabled(kernel) == []


def test_background_button_lets_queued_cells_run(kernel):
    cell, queued = kernel.start("%%train\n" + loop()), kernel.send("pass")
    kernel.until_ticks()
    kernel.click("Background")
    assert (cell.status, queued.status) == ("ok", "ok")
    kernel.until_ticks()
    kernel.click("Pause")
    cell.until_said("Paused at")


def test_force_appears_only_when_a_stop_is_overdue(kernel):
    cell = kernel.start("%%train\n" + loop())
    kernel.until_ticks()
    with kernel.step_held_open():
        kernel.click("Stop")
        kernel.until(lambda: "finishing the step" in kernel.panel())
        assert enabled(kernel) == []
        kernel.click("Force")
        assert "half a step" in cell.wait().text


def test_a_failing_callback_harms_neither_the_run_nor_the_kernel(kernel):
    kernel.must("%%train --background\n" + loop())
    kernel.must(
        "import interruptible_kernel as ik; control = ik.get()._control; control.on_change.append(lambda: 1 / 0)"
    )
    kernel.must("control._want = None")
    kernel.click("Pause")
    kernel.until_ticks(20)
    assert kernel.must("del control._want") == ""


def test_an_ended_run_leaves_a_picture_in_place_of_the_widget(kernel):
    cell = kernel.run("%%train\n" + loop(2))
    (copy, widget), (final, emptied) = cell.of_kind("display_data"), cell.of_kind("update_display_data")[-2:]
    assert "application/vnd.jupyter.widget-view+json" in widget["data"]
    assert (final["transient"], emptied["transient"]) == (copy["transient"], widget["transient"])
    assert (sorted(final["data"]), emptied["data"]) == (["text/html", "text/plain"], {"text/plain": ""})
    assert "<svg" in final["data"]["text/html"]


def test_progress_is_given_as_text_when_nothing_shows_the_widget(kernel):
    cell = kernel.run("%%train --background\n" + loop())
    kernel.until(lambda: any("running · epoch" in str(u["data"]) for u in cell.of_kind("update_display_data")))


def test_updates_are_a_few_a_second_however_fast_the_loop(kernel):
    kernel.must("%%train --background\nwhile True:\n    loss = random.random()")

    def updates():
        return [m["header"]["date"] for m in kernel.log if m["msg_type"] == "comm_msg" and "ik-" in str(m["content"])]

    kernel.until(lambda: len(updates()) > 20)
    assert (updates()[20] - updates()[5]).total_seconds() > 15 / 6
