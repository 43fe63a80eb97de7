"""The state machine and the schedule, with no run behind them."""

import logging

import pytest

from interruptible_kernel._control.control import Control
from interruptible_kernel._control.options import Every, Options
from interruptible_kernel._control.schedule import Schedule
from interruptible_kernel._control.status import State
from interruptible_kernel._errors import TrainingError
from interruptible_kernel._log import logger

pytestmark = pytest.mark.core


def test_a_request_only_asks_for_attention():
    (control := Control(Options())).pause()
    assert (control.state, control.wanted, control.attention) == ("running", "pause", True)


def test_a_resume_withdraws_a_pause_and_nothing_withdraws_a_stop():
    control = Control(Options())
    control.pause(), control.resume()
    assert control.wanted == ""
    control.stop(), control.pause(), control.resume(), control.enter(State.paused)
    assert control.wanted == "stop"


def test_an_ended_run_stays_ended():
    (control := Control(Options())).enter(State.finished)
    with pytest.raises(TrainingError, match="finished run cannot become running"):
        control.enter(State.running)


def test_a_save_asked_for_during_a_save_gets_its_own():
    control = Control(Options())
    first, token = control.save(), control.saves_asked()
    second = control.save()
    control.saved(token)
    assert (first(), second()) == (True, False)


def test_a_broken_observer_is_logged_and_harms_nothing(caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    control = Control(Options())
    control.on_change.append(lambda: 1 / 0)
    with caplog.at_level(logging.DEBUG, logger.name):
        control.pause()
    assert (control.wanted, {record.exc_info[0] for record in caplog.records}) == ("pause", {ZeroDivisionError})


def test_checkpoints_by_step_stay_on_multiples_after_a_resume():
    (schedule := Schedule(Options(every=Every(50, None)), keeps_time=True)).restart(120)
    assert [schedule.is_due(step) for step in (149, 150)] == [False, True]


def test_a_stall_that_is_noticed_late_does_not_hide_a_save():
    control = Control(Options())
    control.set_activity("saving")
    control.note_stall(is_stalled=True)
    assert control.activity == "saving"
