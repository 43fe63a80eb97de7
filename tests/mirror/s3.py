"""A real S3 server on loopback, behind a proxy that can fail as a network does."""

import contextlib
import os
import select
import shutil
import socket
import subprocess
import threading

from kernel import started, wait_until

KEY, SECRET = "test-access-key", "test-secret-0123456789"


def settings(port):
    """The environment of a client that can reach nothing else."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


@contextlib.contextmanager
def server(folder):
    """Yields its port."""
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        port, console = first.getsockname()[1], second.getsockname()[1]
    env = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder), "PATH": os.environ["PATH"]}
    env |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    command = [shutil.which("minio"), "server", "--quiet", str(folder / "data")]
    command += ["--address", f"127.0.0.1:{port}", "--console-address", f"127.0.0.1:{console}"]

    def is_ready():
        assert process.poll() is None, "the S3 server has exited"
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(b"GET /minio/health/cluster HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
            return b" 200 " in connection.recv(100)

    with started(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        wait_until(is_ready, "the S3 server")
        yield port


class Proxy:
    """`fault` is what it does next: "refuse" all; or "cut", "stall" or "corrupt" a checkpoint's bytes."""

    def __init__(self, target):
        self.fault, self.faults_left, self.has_struck = "", float("inf"), threading.Event()
        self._target, self._listener = target, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def fail(self, fault, times=float("inf")):
        self.has_struck.clear()
        self.fault, self.faults_left = fault, times

    def close(self):
        self.fault = "refuse"
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=(self._listener.accept()[0],), daemon=True).start()

    def _relay(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", self._target)) as store:
            for end in (client, store):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for source in select.select([client, store], [], [])[0]:
                    if not (data := self._spoilt(source.recv(2**16))):
                        return
                    (store if source is client else client).sendall(data)

    def _spoilt(self, data):
        fault = self.fault if self.faults_left > 0 else ""
        if not (fault == "refuse" or (fault and b"data.pkl" in data)):
            return data
        self.faults_left -= 1
        self.has_struck.set()
        if fault == "stall":
            wait_until(lambda: self.fault != "stall", "the stall to be ended")
            return data
        return data.replace(b"data.pkl", b"data.pkX") if fault == "corrupt" else b""
