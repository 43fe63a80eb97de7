"""The way back into a cell harms no file, a refusal changes nothing, and the verdict is checked and kept."""

import gc
import json
import shutil
import weakref

import pytest
import torch
from kernel import SETUP, loop
from lab import Case, Lab, resumed, undisturbed

import interruptible_kernel as ik
from interruptible_kernel._control.options import Every
from interruptible_kernel._state import checksum
from interruptible_kernel._state.graph import graph
from interruptible_kernel._store import file

# Some cells leave their logs open, as people's do.
pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:unclosed file .*log-:ResourceWarning")]


def filling(opening, write="out[i * 8 : i * 8 + 8] += model(X[:8]).numpy()"):
    return f"{opening}\nwith torch.no_grad():\n    for i in range(12):\n        {write}\n        tick()\n"


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


MAP = "out = np.memmap('out', 'float32', 'w+', shape=(96, 3))\n"
H5 = "import h5py\n"
GOES_ON = {
    "a memory map": Case("", "", filling(MAP + "out[:] = 1"), "np.fromfile('out', 'float32')"),
    "a memory map from the set-up": Case("", MAP, filling(""), "np.fromfile('out', 'float32')"),
    "a mapped .npy file": Case(
        "", "", filling("out = np.lib.format.open_memmap('out.npy', 'w+', 'float32', (96, 3))"), "np.load('out.npy')"
    ),
    "HDF5, opened in the loop as advised": Case(
        "",
        H5,
        filling(
            "with h5py.File('out.h5', 'w') as f:\n    f.create_dataset('rows', (96, 3), 'f4')",
            "with h5py.File('out.h5', 'a') as f: f['rows'][i * 8 : i * 8 + 8] = model(X[:8]).numpy()",
        ),
        "h5py.File('out.h5')['rows'][:]",
    ),
    "HDF5 that is only read": Case(
        "",
        H5 + "if not SEED:\n    with h5py.File('in.h5', 'w') as f: f['x'] = X.numpy()\nrows = h5py.File('in.h5')['x']",
        loop(2, "model[0].bias.data += float(rows[epoch, 0])"),
        "model",
    ),
    "a database": Case(
        "",
        "import sqlite3",
        filling(
            "db = sqlite3.connect('out.db', check_same_thread=False, isolation_level=None)\n"
            "db.execute('drop table if exists t')\ndb.execute('create table t (i)')",
            "db.execute('insert into t values (?)', [i])",
        ),
        "sqlite3.connect('out.db').execute('select * from t').fetchall()",
    ),
    "a writer that goes round open()": Case(
        "",
        "",
        filling(
            "made = os.close(os.open('out', os.O_WRONLY | os.O_CREAT | os.O_TRUNC))", "open('out', 'a').write('.')"
        ),
        "open('out').read()",
    ),
    "a log that the set-up starts afresh": Case(
        "",
        "name = 'log'\nopen(name, 'w').write('loss')\ndef note(v):\n    with open(name, 'a') as f: print(v, file=f)",
        loop(2, "note(loss)"),
        "open('log').read()",
    ),
    "a handler of logging": Case(
        "",
        "import logging\nlog = logging.getLogger('own')\nlog.handlers = [logging.FileHandler('log', 'w')]",
        loop(2, "log.warning(loss)"),
        "open('log').read(), log.handlers.pop().close()",
    ),
    "a log that the set-up opens": Case(
        "", "log = open('log', 'w', 1)", loop(2, "print(loss, file=log)"), "open('log').read()"
    ),
}


@pytest.mark.parametrize("name", GOES_ON)
def test_an_output_file_goes_on(name, tmp_path):
    case = Case("", SETUP + GOES_ON[name].setup, GOES_ON[name].cell, GOES_ON[name].result)
    expected, _ = undisturbed(case, tmp_path / "plain")
    lab, _ = resumed(case, tmp_path / "run", (4, 4))
    assert (lab.reasons, lab.digest(case.result)) == ([], expected)
    assert files(tmp_path / "run").keys() == files(tmp_path / "plain").keys()


def test_a_memory_map_too_large_to_save_goes_on_too(tmp_path, monkeypatch):
    monkeypatch.setattr(checksum, "LARGEST_MAP", 100)
    test_an_output_file_goes_on("a memory map", tmp_path)
    lab, _ = resumed(Case("", SETUP + MAP, filling(""), ""), tmp_path / "emptied", (4,))
    assert ["`out`" in reason and "r+" in reason for reason in lab.reasons] == [True]


@pytest.mark.parametrize(
    "cell",
    [
        "with h5py.File('out', 'w') as f:\n    out = f.create_dataset('rows', (96, 3), 'f4')\n    for i in range(12):\n"
        "        out[i] = i; tick()",
        "with pq.ParquetWriter('out', pa.schema({'i': pa.int64()})) as writer:\n    for i in range(12):\n"
        "        writer.write_table(pa.table({'i': [i]})); tick()",
    ],
    ids=["HDF5", "Parquet"],
)
def test_a_file_that_a_library_holds_open_is_refused_with_advice_from_the_first_checkpoint(cell, tmp_path):
    setup = H5 + "import pyarrow as pa, pyarrow.parquet as pq"
    first = Lab(tmp_path, setup)
    first.train(cell, stop_at=4)
    assert "but not resumed: line 1 has out open" in first.said
    second, before = Lab(tmp_path, setup), files(tmp_path)
    with pytest.raises(ik.TrainingError, match=r"^Cannot resume.*appending mode"):
        second.train(cell, resume=True)
    assert (files(tmp_path), second.ticks) == (before, 0)


CHANGES_THINGS = """
nn.init.zeros_(model[0].weight)
model.eval().register_forward_hook(lambda *_: None)
opt.param_groups[0]["lr"] = 0.5
big /= 255
notes.append(1)
table["new"] = open(f"log-{SEED}", "w")
"""


def test_a_refusal_names_a_change_that_it_cannot_undo(tmp_path):
    setup = SETUP + "view = memoryview(bytearray(1))\n"
    Lab(tmp_path, setup).train("view[0] += 1\n" + loop(2), stop_at=9)
    with pytest.raises(ik.TrainingError, match="Only `view` changed on the way"):
        Lab(tmp_path, setup).train("view[0] += 1\n" + loop(1), resume=True)


@pytest.mark.parametrize("earlier", ["stopped", "refused"])
def test_a_set_up_that_is_run_again_in_the_same_kernel_is_as_good_as_a_restart(earlier, tmp_path):
    case = Case(
        "", SETUP + "sizes = [0]\n", "sizes[0] += 1\nextra = torch.ones(sizes.pop())\n" + loop(2), "model, extra"
    )
    expected, _ = undisturbed(case, tmp_path / "plain")
    lab = Lab(tmp_path, case.setup)
    lab.train(case.cell, stop_at=9)
    if earlier == "refused":
        lab = Lab(tmp_path, case.setup + "model[0] = nn.Linear(1, 1)")
        with pytest.raises(ik.TrainingError, match="does not fit"):
            lab.train(case.cell, resume=True)
    lab.run(case.setup)
    lab.train(case.cell, resume=True)
    assert (lab.verdict, lab.digest(case.result)) == ("exact", expected)


def test_a_resume_without_the_set_up_names_what_is_missing(tmp_path):
    Lab(tmp_path, SETUP).train(loop(2), stop_at=9)
    lab = Lab(tmp_path)
    del lab.namespace["train_set"]
    with pytest.raises(ik.TrainingError, match="`loader`, `model` and `opt`, which this kernel lacks"):
        lab.train(loop(2), resume=True)
    lab = Lab(tmp_path, SETUP)
    lab.train(loop(2), resume=True)
    assert lab.verdict == "exact"


@pytest.mark.parametrize("way", ["refused", "given up"])
def test_a_resume_that_does_not_arrive_changes_nothing(way, tmp_path):
    setup = SETUP + "big, notes, table = torch.ones(5_000_000), [], {}\n"
    Lab(tmp_path, setup).train(CHANGES_THINGS + "tick()\n" + loop(2), stop_at=9)
    lab = Lab(tmp_path, setup, seed=1)
    state = "model, opt, model.training, len(model._forward_hooks), big.sum(), notes, table, sorted(globals())"
    before = lab.digest(state), files(tmp_path)
    if way == "refused":
        with pytest.raises(ik.TrainingError, match="Nothing was changed"):
            lab.train(CHANGES_THINGS + "tick()\n" + loop(1), resume=True)
    else:
        assert lab.train(CHANGES_THINGS + "tick()\n" + loop(2), resume=True, stop_at=1).control.state == "stopped"
    assert (lab.digest(state), files(tmp_path)) == before


def test_what_a_refusal_cannot_undo_is_named(tmp_path):
    setup = SETUP + "big = torch.ones(5_000_000)\ndef scale(data): data /= 2\n"
    Lab(tmp_path, setup).train("scale(big)\n" + loop(2), stop_at=9)
    with pytest.raises(ik.TrainingError, match="Only `big` changed"):
        Lab(tmp_path, setup).train("scale(big)\n" + loop(1), resume=True)


def test_an_error_of_an_unedited_line_on_the_way_back_is_a_refusal_with_its_cause(tmp_path):
    (tmp_path / "rate").write_text("1")
    cell = "rate = open('rate').read()\n" + loop(2, "os.path.exists('rate') and os.remove('rate')")
    Lab(tmp_path, SETUP).train(cell, stop_at=8)
    with pytest.raises(ik.TrainingError, match=r"^Cannot resume. Line 1 .*No such file"):
        Lab(tmp_path, SETUP).train(cell, resume=True)


def test_state_that_does_not_come_back_is_found_on_arrival(tmp_path):
    setup = """
class Lossy:
    def __init__(self): self.sum = hashlib.md5()
    def state_dict(self): return {"first": self.sum.digest()[0]}
    def load_state_dict(self, state): pass
lossy = Lossy()
"""
    lab, _ = resumed(Case("", SETUP + setup, loop(2, "lossy.sum.update(b'.')"), ""), tmp_path, (4,))
    assert ["`lossy['first']` did not come back" in reason for reason in lab.reasons] == [True]


def test_the_verdict_is_none_at_first_and_stays_approximate(tmp_path):
    verdicts = []
    for edit in ("", "", "model[3].p = 0.5", "model[3].p = 0.5", "model[3].p = 0.5", "model[3].p = 0.5"):
        lab = Lab(tmp_path, SETUP + edit)
        lab.train(loop(2), stop_at=3, resume=True)
        verdicts.append((lab.verdict, len(lab.reasons)))
    assert verdicts == [(None, 0), ("exact", 0), *[("approximate", 1)] * 4]
    assert lab.session.control.state == "finished"


@pytest.mark.parametrize("hidden", ["0", "float(os.environ['CASE_SEED'])"], ids=["same", "other"])
def test_steps_repeated_after_a_crash_are_compared_with_their_losses(hidden, tmp_path):
    cell = f"for t in range(12):\n    loss = learn(model, opt, X * (1 + {hidden}), Y)"
    lab = Lab(tmp_path, SETUP)
    lab.plan[8] = lambda: lab["opt"].step() or 1 / 0
    with pytest.raises(ZeroDivisionError):
        lab.train(cell, every=Every(4, None))
    lab = Lab(tmp_path, SETUP, seed=1)
    lab.train(cell, resume=True)
    if hidden == "0":
        assert (lab.verdict, "the 3 steps repeated" in lab.said) == ("exact", True)
    else:
        assert ["at step 5, `loss` was" in reason for reason in lab.reasons] == [True]
        assert (
            json.loads(graph.as_bytes(file.read(lab.session.control.checkpoint.path)["run"]))["reasons"] == lab.reasons
        )


def test_a_checkpoint_that_could_not_be_read_back_is_not_reported_as_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "MAX_PICKLE_BYTES", 1000)
    lab = Lab(tmp_path, SETUP)
    lab.plan[3] = lambda: lab.session.pause()
    session = lab.start(loop(2))
    assert session.control.wait_for(lambda: session.control.state == "paused", 120)
    assert (session.control.checkpoint, "too many separate objects" in session.control.summary) == (None, True)


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda record: record.pop("metrics"), "lacks a proper `metrics`"),
        (lambda record: record["frames"][0]["variables"].update(model=[10**6]), "node that is not there"),
        (lambda record: record["frames"][0]["loops"][0].update(site=99), "statement that it does not have"),
        (lambda record: record["nodes"][0].update(kind="new"), "no known `kind`"),
    ],
)
def test_a_malformed_record_is_named_and_gives_way_to_the_one_before(spoil, named, tmp_path):
    path = Lab(tmp_path, SETUP).train(loop(2), stop_at=8, every=Every(4, None)).control.checkpoint.path
    contents = torch.load(path, weights_only=True)
    spoil(record := json.loads(graph.as_bytes(contents["run"])))
    torch.save(contents | {"run": graph.as_tensor(json.dumps(record).encode())}, path)
    lab = Lab(tmp_path, SETUP)
    lab.train(loop(2), resume=True)
    assert (named in lab.said, lab.verdict, lab.ticks) == (True, "exact", 8)


def test_a_deleted_run_folder_comes_back_with_its_lock_and_figures(tmp_path):
    lab = Lab(tmp_path, SETUP)
    lab.plan[5] = lambda: shutil.rmtree(tmp_path / "train_runs", ignore_errors=True)
    session = lab.train(loop(2))
    assert (session.control.checkpoint.path.parents[1] / ".lock").exists()
    assert session.metrics()["step"] == list(range(1, 13))
    assert session.control.checkpoint.path.with_name("metrics.csv").read_text().count("loss") == 12


def test_a_failed_head_start_does_not_leave_stale_weights_in_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "_foreach_copy_", lambda *_: 1 / 0)
    lab = Lab(tmp_path, SETUP + "extra = torch.zeros(50_000)")
    lab.plan = {tick: lambda: lab.session.saver.wait() for tick in range(20)}
    lab.train(loop(2, "extra += 1"), every=Every(3, None), keep=9)
    saved = [ik.load(path) for path in tmp_path.rglob("step-*.pt")]
    assert sorted((one["step"], *one["variables"]["extra"].unique().tolist()) for one in saved) == [
        (step, step) for step in (3, 6, 9, 12)
    ]


def test_a_model_that_is_missing_from_objects_is_named(tmp_path):
    lab = Lab(tmp_path, SETUP + "model.state_dict = lambda: 1 / 0")
    lab.train(loop(1))
    assert "`model` is not in the checkpoint's" in lab.said


def test_a_finished_run_that_lacked_memory_does_not_ask_for_a_longer_loop(tmp_path, monkeypatch):
    monkeypatch.setattr("interruptible_kernel._checkpoint.saver.Saver.has_room_for", lambda saver, size: False)
    Lab(tmp_path, SETUP).train(loop(1))
    lab = Lab(tmp_path, SETUP)
    lab.train(loop(2), resume=True)
    assert ("Memory was too short" in lab.said, "make the loop longer" in lab.said) == (True, False)


def test_a_run_leaves_no_cycle_that_keeps_the_users_objects(tmp_path):
    gc.disable()
    try:
        for options in ({"stop_at": 5}, {"resume": True}, {"resume": True}):
            lab = Lab(tmp_path, SETUP)
            lab.train(loop(2), **options)
            held = [weakref.ref(lab[name]) for name in ("model", "loader")]
            lab.namespace.clear()
            assert [reference() for reference in held] == [None, None], options
    finally:
        gc.enable()
