"""`--mirror` against a real S3 server, in real kernels and on the command line."""

import importlib.util
import io
import json
import os
import shutil
import signal
import uuid

import psutil
import pytest
import s3
from commands import COMMAND, notebook, outcome, running
from conftest import require
from kernel import SETUP, TICK, Kernel, is_running, kill_family, loop, wait_until
from lab import PRELUDE, Lab

from interruptible_kernel._control.options import Options, parse_every
from interruptible_kernel._errors import MirrorError
from interruptible_kernel._mirror import transfers
from interruptible_kernel._mirror.store import Store
from interruptible_kernel._mirror.uploader import Uploader

pytestmark = pytest.mark.slow
RESULT = "digest((model, opt, random.random()))"


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    require(shutil.which("minio"), "minio")
    require(importlib.util.find_spec("s3fs"), "s3fs")
    with s3.server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def bucket(port, monkeypatch):
    """A proxy, with the `url` of a new bucket, the `env` that leads there, and `files` that bypass it."""
    import s3fs

    proxy, name = s3.Proxy(port), uuid.uuid4().hex
    proxy.url, proxy.env = f"s3://{name}/runs", s3.settings(proxy.port)
    for key, value in proxy.env.items():
        monkeypatch.setenv(key, value)
    proxy.files = s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{port}", use_listings_cache=False)
    proxy.files.mkdir(name)
    proxy.steps = lambda: [
        entry["step"]
        for path in proxy.files.find(name)
        if path.endswith("/attempt.json")
        for entry in json.loads(proxy.files.cat_file(path))["checkpoints"]
    ]
    yield proxy
    proxy.close()


@pytest.fixture
def connected(kernel, bucket):
    kernel.must(f"os.environ.update({bucket.env})")
    return kernel


def test_a_killed_run_whose_disk_is_wiped_resumes_exactly_from_the_bucket(connected, bucket, tmp_path):
    cell = loop(6, "random.random(); (epoch == 4 and os.path.exists('hold')) and time.sleep(1000)")
    connected.must(cell)
    expected = connected.value(RESULT)
    line = f"%%train --every 5 --mirror {bucket.url}"
    with Kernel(tmp_path / "machine", **bucket.env) as first:
        (first.folder / "hold").touch()
        bucket.fail("cut", times=7)  # so that the driver retries, which draws random numbers
        first.start(f"{line}\n{cell}")
        first.until(lambda: "in the mirror</span> step 20" in first.panel(), "the panel to show the upload")
        assert (bucket.has_struck.is_set(), "saved here</span> step 20" in first.panel()) == (True, True)
        kill_family(first.pid)
    shutil.rmtree(tmp_path / "machine")
    with Kernel(tmp_path / "machine", seed=1, **bucket.env) as second:
        said = second.must(f"{line} --resume\n{cell}")
        assert (": exact." in said, f"The mirror has it too: {bucket.url}." in said) == (True, True), said
        assert (second.value(RESULT), "(step 20) from" in said) == (expected, True)
        assert second.value("ik.get().metrics['step']") == list(range(1, 37))
    assert bucket.steps()[-1] == 36


def test_an_outage_is_said_once_and_a_pause_says_what_is_not_there_yet(connected, bucket):
    request = connected.start(f"%%train --every 3 --mirror {bucket.url}\n{loop()}")
    connected.until(lambda: "in the mirror</span> step" in connected.panel(), "the first upload")
    bucket.fail("refuse")
    request.until_said("is failing")
    connected.until_ticks(10)
    connected.interrupt()
    assert "It is not in the mirror yet, which has step" in request.wait().text
    assert "failing" in connected.panel()
    step = connected.value("ik.get().step")
    assert bucket.steps()[-1] < step
    bucket.fail("")
    request.until_said(f"The mirror works again, and now has step {step:,}.")
    assert (bucket.steps()[-1], request.text.count(f"{bucket.url} is failing")) == (step, 1)
    assert "The mirror has it too" in connected.must("%train stop")
    stored = [path.read_bytes() for path in connected.folder.glob("train_runs/**/*") if path.is_file()]
    stored += [*bucket.files.cat(bucket.url, recursive=True, on_error="omit").values(), request.text.encode()]
    assert [data for data in stored if s3.SECRET.encode() in data] == []


def test_no_secret_of_the_set_up_is_in_the_crash_record(connected):
    connected.must("%%train --background\n" + loop())
    connected.until_ticks()
    record = next(connected.folder.glob("train_runs/*/*/.live/run.json")).read_text()
    assert ("AWS_SECRET_ACCESS_KEY" in record, s3.SECRET in record) == (True, False)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [("secret", "access was refused"), ("bucket", "there is no bucket `absent`"), ("refuse", "127.0.0.1")],
)
def test_a_mirror_that_cannot_work_is_reported_before_training(connected, bucket, fault, expected):
    connected.must("os.environ['AWS_SECRET_ACCESS_KEY'] += '-wrong'" * (fault == "secret"))
    bucket.fail(fault * (fault == "refuse"))
    said = connected.fails(f"%%train --mirror {'s3://absent/runs' if fault == 'bucket' else bucket.url}\n{loop(1)}")
    assert ("Cannot use the mirror" in said, expected in said, s3.SECRET in said) == (True, True, False), said
    assert (connected.ticks, bucket.files.exists("absent")) == (0, False)


def test_a_slow_link_skips_to_the_newest_and_never_holds_up_training(bucket, tmp_path):
    lab = Lab(tmp_path, SETUP)
    bucket.fail("stall")
    lab.plan[4] = lambda: wait_until(bucket.has_struck.is_set, "an upload to begin")
    uploader = Uploader(lab.start(loop(5), mirror=bucket.url, every=parse_every("2"), keep=1).control)
    lab.wait()
    assert (lab.ticks, bucket.steps(), uploader.status().is_current) == (30, [], False)
    bucket.fail("")
    wait_until(lambda: not uploader.is_active(), "the uploads to end")
    names = [path.rpartition("/")[2] for path in bucket.files.find(bucket.url)]
    assert (names, uploader.status().is_current) == (["attempt.json", "metrics.csv", "step-000030.pt"], True)


@pytest.mark.parametrize("size", [100, 9_000_000])
def test_an_upload_that_is_changed_on_its_way_never_replaces_the_file(bucket, monkeypatch, size):
    import fsspec

    # Without the checksums that botocore may add, as with older releases and other stores.
    options = {"s3": {"payload_signing_enabled": False}, "request_checksum_calculation": "when_required"}
    given = {"endpoint_url": bucket.env["AWS_ENDPOINT_URL"], "config_kwargs": options}
    monkeypatch.setitem(fsspec.config.conf, "s3", given)
    store, data = Store(bucket.url, lambda: None), b"data.pkl" + os.urandom(size)
    monkeypatch.setattr(store, "get", None)  # the store's own checksum has to do
    store.put("a[1]", io.BytesIO(data), len(data))
    monkeypatch.delattr(store, "get")
    bucket.fail("corrupt")
    with pytest.raises(MirrorError, match="changed on its way"):
        store.put("a[1]", io.BytesIO(data + b"more"), len(data) + 4)
    assert (bucket.files.cat_file(f"{bucket.url}/a[1]") == data, store.names("")) == (True, ["a[1]"])


def test_a_download_outlasts_faults_and_an_outage_is_not_taken_for_damage(bucket, tmp_path):
    lab = Lab(tmp_path / "first", SETUP)
    place = lab.train(loop(2), stop_at=7, mirror=bucket.url).control.options
    transfers.push(place)
    lab = Lab(tmp_path / "second", SETUP)
    transfers.pull(Options("job", lab.folder / "train_runs", mirror=bucket.url), "job", writes=False)
    bucket.fail("refuse")
    with pytest.raises(MirrorError, match="Cannot fetch"):
        lab.train(loop(2), resume=True)
    bucket.fail("corrupt", times=1)
    lab.train(loop(2), resume=True)
    assert (lab.verdict, lab.ticks, bucket.has_struck.is_set()) == ("exact", 5, True)


def test_the_command_line_waits_for_the_mirror_before_it_exits(bucket, tmp_path):
    (tmp_path / "a.ipynb").write_text(json.dumps(notebook(PRELUDE, TICK, SETUP, f"%%train --every 5\n{loop()}")))
    with running(*COMMAND, "a.ipynb", "--mirror", bucket.url) as process:
        wait_until(bucket.steps, "the first upload")
        bucket.fail("refuse")
        process.send_signal(signal.SIGTERM)
        said = "".join(iter(process.stdout.readline, f"Waiting for the mirror {bucket.url}.\n"))
        bucket.fail("")
        assert outcome(process)[0] == 75
    assert (f"--resume --mirror {bucket.url}`" in said, "not in the mirror yet" in said) == (True, True), said
    assert bucket.steps()[-1] == (tmp_path / "ticks").stat().st_size


def test_the_upload_outlives_a_kernel_that_is_shut_down(bucket, tmp_path):
    with Kernel(tmp_path, **bucket.env) as kernel:
        kernel.must(f"%%train --background --mirror {bucket.url}\n{loop()}")
        kernel.until_ticks()
        children = psutil.Process(kernel.pid).children()
        (uploads,) = [child for child in children if "_mirror.worker" in "".join(child.cmdline())]
        bucket.fail("stall")
        kernel.manager.shutdown_kernel()
        assert bucket.steps() == []
        bucket.fail("")
        wait_until(lambda: not is_running(uploads), "the transfer process to end")
        assert bucket.steps() == [kernel.ticks]
        kernel.manager.shutdown_kernel = lambda now: None
