"""Interrupts aimed at the first 50 ms of a start or a resume. `INTERRUPTS=100` sends that many in each case."""

import os
import random
import time

import pytest
from kernel import loop

pytestmark = [pytest.mark.kernel, pytest.mark.core]

COUNT = int(os.environ.get("INTERRUPTS", "8"))


@pytest.mark.parametrize(
    ("flags", "before", "cell"),
    [
        ("", "stop", "start"),
        ("", "pause", "%train resume"),
        ("", "stop", "%train resume"),
        ("--isolate", "stop", "start"),
        ("--isolate", "pause", "%train resume"),
        ("--isolate", "stop", "%train resume"),
    ],
)
def test_none_is_lost_and_none_strays(kernel, flags, before, cell):
    chance, start = random.Random(f"{flags}{before}{cell}"), f"%%train {flags}\n" + loop()
    kernel.must(start.replace("%%train", "%%train --background"))
    kernel.until_ticks()
    kernel.must(f"%train {before}")
    for _ in range(COUNT):
        request = kernel.send(start if cell == "start" else cell)
        kernel.until(lambda: request.messages)  # noqa: B023
        time.sleep(0.05 * chance.random() ** 2)
        kernel.interrupt()
        assert request.status == "error"
        assert "interruptible_kernel/" not in request.text
        assert kernel.value("str(ik.get().state)") in ("paused", "stopped"), request.text
        kernel.must(f"%train {before}")
    kernel.must("%train resume --background" if cell != "start" else start.replace("%%train", "%%train --background"))
    kernel.until_ticks(20)
    assert kernel.value("str(ik.get().state), ik.get().reasons") == ("running", [])
