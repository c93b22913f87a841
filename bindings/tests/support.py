"""A daemon for each test, and running programs."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
BUILT = Path(os.environ.get("RDS_BIN_DIR", TARGET / "debug"))
PATIENCE = 30
FORBIDDEN_PORT = 77


def run(*command, timeout=PATIENCE * 2, **options):
    """Returns what a command prints. It must succeed."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    if done.returncode != 0:
        raise AssertionError(f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError("the condition never held")
        time.sleep(0.005)


class WithDaemon(unittest.TestCase):
    """Each test has a directory, and a daemon of its own on loopback at $RDS_SOCKET."""

    def setUp(self):
        self.directory = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.directory)
        self.host = "127." + ".".join(str(random.randrange(1, 255)) for _ in range(3))
        self.path = self.directory / "rds.sock"
        os.environ["RDS_SOCKET"] = str(self.path)
        self.config = self.directory / "rdsd.toml"
        self.config.touch(mode=0o600)
        self.config.write_text(
            f'addr = "{self.host}"\n'
            f"[[reserve]]\nports = [{FORBIDDEN_PORT}]\nusers = [{os.geteuid() + 1}]\n"
        )
        self.start_daemon()
        self.addCleanup(self.kill_daemon)

    def start_daemon(self):
        self.path.unlink(missing_ok=True)
        self.daemon = subprocess.Popen(
            [BUILT / "rdsd", "--config", self.config, "--state-dir", self.directory / "state"],
            env=os.environ | {"RDS_LOG": "error"},
        )
        wait_until(lambda: self.path.exists() or self.daemon.poll() is not None)
        self.assertIsNone(self.daemon.poll())

    @contextlib.contextmanager
    def daemon_stopped(self):
        self.daemon.send_signal(signal.SIGSTOP)
        os.waitpid(self.daemon.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.daemon.send_signal(signal.SIGCONT)

    def kill_daemon(self):
        self.daemon.kill()
        self.daemon.wait()
