"""Throw-away hosts: copies of this machine in their own namespaces, joined only to each other."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = Path(os.environ["RDS_PACKAGE"])
PATIENCE = 30
ENVIRONMENT = {
    "PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/root",
    "LANG": "C.UTF-8",
    "TERM": "xterm",
}


def wait_until(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError(f"waited in vain until {what}")
        time.sleep(0.02)


def children(pid: int) -> list[int]:
    found = subprocess.run(["pgrep", "--parent", str(pid)], capture_output=True, check=False)
    return [int(child) for child in found.stdout.split()]


class Job:
    """A command that is running on a host."""

    def __init__(self, command: str, argv: list[str], log: Path) -> None:
        self.command = command
        self.log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                argv, stdin=subprocess.PIPE, stdout=output, stderr=output, env=ENVIRONMENT
            )

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def wait_for(self, text: str) -> "Job":
        wait_until(
            f"`{self.command}` says {text!r}",
            lambda: text in self.output or self.process.poll() is not None,
        )
        assert text in self.output, f"`{self.command}` ended without {text!r}:\n{self.output}"
        return self

    def type(self, keys: str) -> None:
        assert self.process.stdin
        self.process.stdin.write(keys.encode())
        self.process.stdin.flush()

    def finish(self, status: int | None = 0) -> str:
        """Ends its input, and returns its output. A `status` of None accepts any ending."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=PATIENCE)
        ended = self.process.returncode
        assert ended is not None, f"`{self.command}` does not end:\n{self.output}"
        assert status in (ended, None), f"`{self.command}` ended with {ended}:\n{self.output}"
        return self.output.strip()

    def stop(self, how: signal.Signals = signal.SIGTERM) -> str:
        """Signals the program itself, under its wrappers, which must then end well."""
        pid = self.process.pid
        while below := children(pid):
            pid = below[0]
        os.kill(pid, how)
        return self.finish()


class Host:
    """Its PID 1 is systemd, or else does nothing. It has the package in /root, not installed."""

    def __init__(self, test: unittest.TestCase, name: str, systemd: bool) -> None:
        self.address = "127.0.0.1"
        self.systemd = systemd
        self.jobs: list[Job] = []
        self.scratch = Path(tempfile.mkdtemp(prefix="rds-host-"))
        test.addCleanup(shutil.rmtree, self.scratch)
        self.cgroup = own_cgroup() / self.scratch.name
        self.cgroup.mkdir()
        init = ["/lib/systemd/systemd", "--unit=multi-user.target"]
        self.keeper = subprocess.Popen(
            [
                *("sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', self.cgroup),
                *("setpriv", "--pdeathsig", "KILL", "unshare", "--kill-child"),
                *("--pid", "--mount", "--net", "--uts", "--ipc", "--cgroup"),
                *(Path(__file__).with_name("boot"), self.scratch, name),
                *(init if systemd else ["sleep", "infinity"]),
            ],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=ENVIRONMENT,
        )
        test.addCleanup(self.destroy)
        assert self.keeper.stdout
        with self.keeper.stdout as progress:
            said = progress.readline().decode()
        assert said == "booted\n", f"{name} did not boot: {said}"
        (self.pid,) = children(self.keeper.pid)
        self.put(f"/root/{PACKAGE.name}", PACKAGE.read_bytes())
        if systemd:
            self.wait_until("systemctl is-active multi-user.target")

    def destroy(self) -> None:
        # The end of PID 1 ends every process of the host.
        for pid in children(self.keeper.pid):
            os.kill(pid, signal.SIGKILL)
        self.keeper.wait()
        for job in self.jobs:
            job.finish(None)
        for directory, _, _ in os.walk(self.cgroup, topdown=False):
            os.rmdir(directory)

    def argv(self, command: str, user: str = "root") -> list[str]:
        enter = ["nsenter", "--all", "--target", str(self.pid)]
        if user != "root":
            enter += ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        home = f"HOME=~{user}; cd\n"
        return [*enter, "bash", "-e", "-o", "pipefail", "-c", home + command]

    def start(self, command: str, user: str = "root") -> Job:
        log = self.scratch / f"{len(self.jobs)}.log"
        self.jobs.append(Job(command, self.argv(command, user), log))
        return self.jobs[-1]

    def run(self, command: str, user: str = "root", status: int | None = 0) -> str:
        return self.start(command, user).finish(status)

    def succeeds(self, command: str) -> bool:
        job = self.start(command)
        job.finish(None)
        return job.process.returncode == 0

    def wait_until(self, command: str) -> None:
        wait_until(f"`{command}` succeeds", lambda: self.succeeds(command))

    def ask(self, arguments: str) -> Any:
        return json.loads(self.run(f"rds-cli --json {arguments}"))

    def unit(self, field: str) -> str:
        return self.run(f"systemctl show rds --value --property {field}")

    def get(self, path: str) -> bytes:
        return subprocess.check_output(self.argv(f"cat {path}"), env=ENVIRONMENT)

    def put(self, path: str, contents: bytes, user: str = "root") -> None:
        """A new file is private to `user`. One that exists keeps its owner and mode."""
        command = f"mkdir -p $(dirname {path}); umask 077; cat >{path}"
        subprocess.run(self.argv(command, user), input=contents, env=ENVIRONMENT, check=True)

    def install(self) -> str:
        return self.run("dpkg --install rds_*.deb")

    def get_newer_package(self) -> None:
        """Puts the same files, under a higher version, in the package's place."""
        self.run(
            "dpkg-deb --raw-extract rds_*.deb newer; rm rds_*.deb\n"
            "sed -i '/^Version:/s/$/+newer/' newer/DEBIAN/control\n"
            "dpkg-deb -Znone --build newer .; rm -r newer"
        )

    def wait_for_nodes(self, count: int, user: str = "root") -> None:
        def are_up() -> bool:
            return self.run("rds-cli --json nodes", user, None).count('"up":true') == count

        wait_until(f"{self.address} sees {count} nodes", are_up)


def own_cgroup() -> Path:
    mount = subprocess.check_output(["findmnt", "-fno", "TARGET", "-t", "cgroup2"], text=True)
    own = Path("/proc/self/cgroup").read_text().partition("0::")[2].splitlines()[0]
    return Path(mount.strip() + own)


def two_hosts(test: unittest.TestCase, systemd: bool) -> tuple[Host, Host]:
    """10.0.0.1 and 10.0.0.2, with a cable between them and no route to anywhere else."""
    one, two = Host(test, "db1", systemd), Host(test, "db2", systemd)
    cable = f"eth0 netns {one.pid} type veth peer name eth0 netns {two.pid}"
    subprocess.run(["ip", "link", "add", *cable.split()], env=ENVIRONMENT, check=True)
    for host, address in (one, "10.0.0.1"), (two, "10.0.0.2"):
        host.address = address
        host.run(f"ip address add {address}/24 dev eth0; ip link set eth0 up")
    return one, two


class Stream:
    """Numbered lines that keep going to a port, while something is done to the daemons."""

    def __init__(self, sender: Host, receiver: Host) -> None:
        self.receiving = receiver.start("rds-cli recv 4100").wait_for("listening on")
        numbers = "n=0; until [ -e enough ]; do echo $((++n)); sleep 0.01; done; rm enough"
        send = f"rds-cli --json send {receiver.address}:4100"
        self.sender = sender
        self.sending = sender.start(f"({numbers}) | {send}")
        self.receiving.wait_for("\n1\n")

    def assert_whole(self) -> None:
        self.sender.run("touch enough")
        sent = json.loads(self.sending.finish().splitlines()[-1])["delivered"]
        self.receiving.wait_for(f"\n{sent}\n")
        received = [int(line) for line in self.receiving.stop().splitlines() if line.isdigit()]
        assert received == list(range(1, sent + 1)), f"sent 1 to {sent}, and received {received}"
