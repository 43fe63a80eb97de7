"""Under `%%train` a cell still behaves like a cell."""

import pytest
from kernel import SETUP, loop

pytestmark = [pytest.mark.kernel, pytest.mark.core]


def test_namespace_escapes_and_last_value(kernel):
    cell = kernel.run("%%train\nword = 'hi'\n!echo shell {word}\nhere = %pwd\n" + loop(1) + "6 * 7")
    assert "shell hi" in cell.text
    assert [result["data"]["text/plain"] for result in cell.of_kind("execute_result")] == ["42"]
    assert kernel.value("here, epoch") == (str(kernel.folder), 0)
    assert kernel.run("%%train\n" + loop(1) + "6 * 7;").of_kind("execute_result") == []


def test_top_level_await(kernel):
    assert "'woke'" in kernel.must("%%train\nimport asyncio\n" + loop(1) + "await asyncio.sleep(0, 'woke')")


def test_error_shows_the_users_lines_and_can_be_debugged(kernel):
    kernel.must(
        "def fit():\n    for x, y in loader:\n        learn(model, opt, x, y)\n        secret = 41\n        1 / 0"
    )
    cell = kernel.run("%%train\n\nfit()")
    assert [error["ename"] for error in cell.of_kind("error")] == ["ZeroDivisionError"]
    assert "-> 3 fit()" in cell.text
    assert "1 / 0" in cell.text
    assert "interruptible_kernel/" not in cell.text
    assert "run_cell_magic" not in cell.text
    assert kernel.value("type(ik.get().error).__name__, str(ik.get().state)") == ("ZeroDivisionError", "failed")
    debugger = kernel.start("%debug")
    for answer in ("p secret + 1", "q"):
        kernel.client.get_stdin_msg(timeout=60)
        kernel.client.input(answer)
    assert "42" in debugger.wait().text


def test_background_failure_is_shown_in_its_cell_and_raised_by_wait(kernel):
    kernel.run("%%train --background\n" + loop(1, "1 / 0")).until_said("ZeroDivisionError")
    assert "1 / 0" in kernel.fails("%train wait")
    assert "ZeroDivisionError" in kernel.fails("import interruptible_kernel as ik; ik.get().wait()")


def test_input_is_answered_in_a_waiting_cell_and_refused_in_the_background(kernel):
    cell = kernel.start("%%train\n" + loop(1) + "answer = input('name? ')")
    assert kernel.client.get_stdin_msg(timeout=60)["content"]["prompt"] == "name? "
    kernel.client.input("Ada")
    assert (cell.status, kernel.value("answer")) == ("ok", "Ada")
    kernel.run("%%train --background\n" + loop(1) + "input()").until_said("needs a cell that waits")


def test_torch_settings_of_the_thread_carry_over_both_ways(kernel):
    kernel.must("torch.set_grad_enabled(False)")
    kernel.must("%%train\ninside = torch.is_grad_enabled(), torch.get_num_threads()\ntorch.set_grad_enabled(True)")
    assert kernel.value("inside, torch.is_grad_enabled()") == ((False, 1), True)


def test_stop_runs_finally_and_gets_past_a_bare_except(kernel):
    kernel.must("""%%train --background
events = []
try:
    for epoch in range(10**6):
        try:
            for x, y in loader:
                learn(model, opt, x, y)
        except:
            events.append("caught")
finally:
    for word in ["cleaned"]:
        events.append(word)
events.append("published")
""")
    kernel.until_ticks()
    assert "Stopped at" in kernel.must("%train stop")
    assert kernel.value("events") == ["cleaned"]


def test_output_stays_with_its_cell_while_others_run(kernel):
    kernel.must("import logging, sys, tqdm, matplotlib.pyplot as plt\n%matplotlib inline")
    kernel.must("logger = logging.getLogger('mine'); logger.handlers = [logging.StreamHandler()]")
    run = kernel.run("""%%train --background
plt.plot([1, 2])
for x, y in tqdm.tqdm(loader, desc="a bar"):
    learn(model, opt, x, y)
    while not os.path.exists("go"):
        time.sleep(0.01)
    print("a print"); display("a display"); logger.warning("a log line")
plt.title("still mine")
lines = len(plt.gca().lines)
""")
    kernel.until_ticks(1)
    first = kernel.run("plt.plot([3, 4]);")
    second = kernel.run("open('go', 'w').close(); print('mine'); import interruptible_kernel as ik; ik.get().wait();")
    run.until_said("Finished")
    assert all(text in run.text for text in ("a print", "a display", "a log line", "a bar"))
    assert second.text == "mine\n"
    images = [
        sum("image/png" in shown["data"] for shown in cell.of_kind("display_data")) for cell in (run, first, second)
    ]
    assert (images, kernel.value("lines")) == ([1, 1, 0], 1)


def test_a_flood_of_prints_is_thinned_and_kept_in_a_file(kernel):
    text = kernel.must("%%train\n" + loop(2, "for i in range(5000): print('line', i)"))
    assert text.count("\n") < 6000
    log = next(kernel.folder.rglob("output.log")).read_text()
    assert log.count("\n") + text.count("line ") >= 60_000


def test_evaluating_in_a_pause_does_not_change_the_result(kernel):
    cell = "total = 0\n" + loop(8, "total += loss * epoch")
    kernel.must("torch.manual_seed(5)" + SETUP + cell)
    expected = kernel.value("digest((model, opt, total))")
    kernel.must("torch.manual_seed(5)" + SETUP)
    kernel.dawdle_until_resumed()
    kernel.must("%%train --background\n" + cell)
    kernel.until_ticks()
    kernel.must("%train pause")
    said = kernel.must("total = epoch = 7\nfor x, y in loader: model(x).sum().backward()\nmodel.eval();")
    assert "rebound `epoch`, `total`" in said
    assert "rebound" not in kernel.must("ik.get().resume(); time.sleep(0.3); ik.get().pause()")
    kernel.must("%train resume")
    assert kernel.value("digest((model, opt, total))") == expected


def test_a_learning_rate_set_in_a_pause_stays(kernel):
    kernel.dawdle_until_resumed()
    kernel.must("%%train --background\n" + loop(8))
    kernel.until_ticks()
    kernel.must("%train pause")
    before = kernel.value("model[0].weight.tolist()")
    kernel.must("opt.param_groups[0]['lr'] = 0.0")
    kernel.must("%train stop")
    assert ": exact." in kernel.must("%train resume")
    assert kernel.value("model[0].weight.tolist()") == before


@pytest.mark.parametrize(
    ("code", "warning"),
    [
        ("torch.rand(1);", "drew random numbers"),
        ("nn.Linear(2, 2);", "drew random numbers"),
        ("np.random.rand();", "drew random numbers"),
        ("random.shuffle([1, 2]);", "drew random numbers"),
        ("x = 3", "rebound `x`"),
        ("model.eval();", "switched the mode of `model`"),
        ("unrelated = torch.ones(3).sum(), random.Random(1).random(), np.random.default_rng(0).random()", None),
        ("torch.rand(1, generator=torch.Generator());", None),
    ],
)
def test_cells_beside_a_background_run_are_told_what_they_touched(kernel, code, warning):
    kernel.must("%%train --background\n" + loop())
    kernel.until_ticks()
    with kernel.step_held_open():
        said = kernel.must(code)
    assert warning in said if warning else said == ""


def test_a_cell_with_no_loop_says_so(kernel):
    assert "No loop can be seen" in kernel.must("%%train\nmodel(X).sum().backward(); opt.step()")
    assert kernel.value("sorted(ik.load(ik.get().checkpoint)['objects'])") == ["model", "opt"]
