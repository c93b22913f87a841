"""Every command of the operator's guide, on two hosts that run systemd."""

import signal
import unittest

from hosts import Host, Stream, two_hosts, wait_until
from pages import Page, look_at_top

KEY = "/etc/rds/key"
# The unit only refuses a system call that its filter lacks, which could go unnoticed.
FATAL_FILTER = b"[Service]\nSystemCallErrorNumber=\nRestart=no\n"


def on(host: Host, command: str) -> str:
    """Runs a command that was written for 10.0.0.1, with the host's own address where it is due."""
    for before in 'addr = "', 'metrics = "', "http://":
        command = command.replace(f"{before}10.0.0.1", before + host.address)
    return host.run(command)


class Guide(unittest.TestCase):
    def test_every_command(self) -> None:
        self.page = Page(self, "docs/operations.md")
        self.hosts = self.one, self.two = two_hosts(self, systemd=True)
        self.install()
        self.make_a_cluster()
        self.check_it()
        stream = Stream(self.one, self.two)
        self.watch_it()
        self.when_something_is_wrong()
        self.change_a_setting()
        self.rotate_the_key()
        self.upgrade()
        stream.assert_whole()
        self.remove()
        self.page.assert_all_run()

    def on_each(self, about: str, expected: str = "^") -> None:
        command = self.page.next(about)
        for host in self.hosts:
            self.assertRegex(on(host, command), expected)

    def on_first(self, about: str, expected: str = "^") -> None:
        self.assertRegex(self.one.run(self.page.next(about)), expected)

    def install(self) -> None:
        for host in self.hosts:
            host.put("/etc/systemd/system/rds.service.d/test.conf", FATAL_FILTER)
        self.on_each("apt install")
        self.on_each("ping", "answered 1 of 1")

    def make_a_cluster(self) -> None:
        self.on_first("keygen", "preferred")
        self.two.put("key", self.one.get("key"))
        self.on_each("install")
        self.on_each("rds.toml")
        self.on_each("--check", r"ok: would serve 10\.0\.0\.\d, with key")
        self.on_each("restart")
        for host in self.hosts:
            host.wait_for_nodes(2)

    def check_it(self) -> None:
        self.on_first("nodes", r"(?s)10\.0\.0\.1 .*10\.0\.0\.2 ")
        self.on_first("ping", "answered 1 of 1")
        self.on_first("doctor", "10.0.0.2")

    def watch_it(self) -> None:
        look_at_top(self.one, self.page.next("top"), "10.0.0.2")
        self.on_first("sessions", r"10\.0\.0\.2 +up")
        self.on_first("journalctl", r"rdsd\[\d+\]: ready")
        self.on_first("/readyz")
        self.on_first("/metrics", "(?m)^rds_")
        self.one.run("ls /usr/share/rds/prometheus/*.y*ml")

    def when_something_is_wrong(self) -> None:
        one = self.one
        self.on_first("status", r"active \(running\)")
        self.on_first("info", "rds-cli")
        for level in "debug", "info":
            self.on_first("log-level")
            self.assertIn(level, one.run("rds-cli log-level"))

        def connections() -> int:
            return sum(session["connections"] for session in one.ask("info sessions"))

        before = connections()
        self.on_first("reset")
        wait_until("the session is up again", lambda: connections() > before)

        capture = one.start(self.page.next("capture")).wait_for("capturing")
        one.run("rds-cli send 10.0.0.2:4100 captured")
        capture.stop(signal.SIGINT)
        self.on_first("tshark", r"\d → 4100 Len=8")

    def change_a_setting(self) -> None:
        self.on_first("allow")
        self.on_first("reload")
        self.one.wait_until("journalctl -u rds -o cat | grep ^reloaded")
        self.assertIn("refused", self.one.run("rds-cli send 10.0.1.1:4000 hello", status=1))

    def rotate_the_key(self) -> None:
        page, one = self.page, self.one
        add, prefer, drop = page.next("--add"), page.next("--prefer"), page.next("--drop")
        reload, show = page.next("reload"), page.next("info")

        def hand_out(*keys: str) -> None:
            self.two.put(KEY, one.get(KEY))
            for host in self.hosts:
                host.run(reload)
                listed = ",".join(f'"{key}"' for key in keys)
                host.wait_until(f"rds-cli --json info | grep -F '\"keys\":[{listed}]'")
                self.assertRegex(host.run(show), ".*".join(keys))

        old, _, new, _ = one.run(add).split()
        hand_out(old, new)
        one.run(f"NEW={new}; {prefer}")
        hand_out(new, old)
        one.run(f"OLD={old}; {drop}")
        hand_out(new)
        one.wait_until(f"rds-cli --json info sessions | grep {new}")

    def upgrade(self) -> None:
        commands = [self.page.next(about) for about in ("apt install", "/readyz", "doctor")]
        for host in self.hosts:
            pid, incarnation = host.unit("MainPID"), host.ask("info")["incarnation"]
            host.get_newer_package()
            for command in commands:
                on(host, command)
            self.assertNotEqual(host.unit("MainPID"), pid)
            self.assertEqual(host.ask("info")["incarnation"], incarnation)

    def remove(self) -> None:
        one = self.one
        for about in "remove", "purge":
            removal = one.start(self.page.next(about))
            removal.type("y\n")
            removal.finish()
            self.assertEqual(one.unit("ActiveState"), "inactive")
            for kept in "/etc/rds/rds.toml", "/run/rdsd/store":
                self.assertEqual(one.succeeds(f"test -e {kept}"), about == "remove", kept)
        one.run(f"test -e {KEY}")
