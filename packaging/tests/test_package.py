"""The package's life on a host, and its unit under a real systemd."""

import json
import unittest

from hosts import ROOT, Host, Stream, wait_until

CONFIG = "/etc/rds/rds.toml"
DROP_INS = "/etc/systemd/system/rds.service.d"


class WithoutSystemd(unittest.TestCase):
    def test_it_installs_works_outside_the_checkout_and_goes_away(self) -> None:
        host = Host(self, "db1", systemd=False)
        host.run(f"useradd --create-home alice; mount --mkdir -t tmpfs hidden {ROOT}")
        self.assertNotRegex(host.install(), "(?i)warning|error|fail")
        self.assertEqual(host.run("dpkg --verify rds"), "")
        host.run("zgrep -q '^==== ring ' /usr/share/doc/rds/third-party-licences.gz")
        host.run("test -L /etc/systemd/system/multi-user.target.wants/rds.service")

        acts = host.run("rds-cli --json demo", "alice").splitlines()
        self.assertIn("receiver_killed", [json.loads(act)["act"] for act in acts if act[0] == "{"])

        host.start("rdsd").wait_for("ready")
        host.put("hello.c", (ROOT / "bindings/c/examples/hello.c").read_bytes())
        self.assertIn("hello", host.run("cc hello.c $(pkg-config --cflags --libs rds); ./a.out"))
        bind = "import socket as s; s.socket(s.AF_RDS, s.SOCK_SEQPACKET).bind(('127.0.0.1', 4000))"
        host.run(f'LD_PRELOAD=librds_preload.so python3 -c "{bind}"')
        host.run("zgrep -q key /usr/share/man/{man8/rdsd.8,man1/rds-cli-keygen.1}.gz")
        host.run("grep -q key-file /usr/share/{bash-completion,zsh,fish}/*completions*/*rdsd*")

        files = host.run("dpkg --listfiles rds | xargs -I{} find {} -maxdepth 0 ! -xtype d").split()
        host.run("dpkg --remove rds")
        self.assertEqual(host.run(f"ls {' '.join(files)} 2>/dev/null", status=2), CONFIG)
        host.run("dpkg --purge rds")
        self.assertEqual(host.run("find /etc/rds /etc/systemd -name '*rds*' 2>&- || true"), "")


class UnderSystemd(unittest.TestCase):
    def setUp(self) -> None:
        self.host = Host(self, "db1", systemd=True)
        self.host.install()

    def test_the_unit_is_sound_and_confines_the_daemon(self) -> None:
        host = self.host
        self.assertEqual(host.run("systemd-analyze verify --man=no rds.service"), "")
        # The threshold is in tenths, and is itself allowed.
        unit = "/lib/systemd/system/rds.service"
        host.run(f"systemd-analyze security --offline=true --threshold=24 {unit}")

        status = host.run(f"cat /proc/{host.unit('MainPID')}/status")
        self.assertRegex(status, rf"Uid:\s+{host.run('id -u rds')}\s")
        self.assertRegex(status, r"(?s)CapBnd:\s+0+\n.*NoNewPrivs:\s+1\n.*Seccomp:\s+2\n")
        self.assertEqual(host.run("findmnt -no FSTYPE /run/rdsd"), "tmpfs")
        self.assertIn("ready", host.run("journalctl --sync; journalctl -u rds -o cat"))

        # Through all that, it sees who its clients are.
        host.run("useradd --create-home alice")
        host.start("rds-cli recv 4000", "alice").wait_for("listening on")
        (socket,) = host.ask("info sockets")
        self.assertEqual(socket["uid"], int(host.run("id -u alice")))
        self.assertIn(f"pid {socket['pid']} (rds-cli)", host.run("rds-cli recv 4000", status=1))

        host.run(f"install -D -t {DROP_INS} -m 644 /usr/share/rds/verbs.conf")
        host.run("systemctl daemon-reload; systemctl restart rds")
        self.assertEqual(host.run("systemd-analyze verify --man=no rds.service"), "")

    def test_nothing_is_lost_when_it_is_stopped_killed_or_hung(self) -> None:
        host = self.host
        host.run(
            f"mkdir {DROP_INS}; printf '[Service]\\nWatchdogSec=2s\\n' >{DROP_INS}/quick.conf\n"
            "systemctl daemon-reload; systemctl restart rds"
        )
        stream = Stream(host, host)
        before = host.ask("info")["incarnation"], host.run("stat -c %i /run/rds")
        host.run("systemctl stop rds; systemctl start rds")
        fed = host.unit("WatchdogTimestampMonotonic")
        wait_until("it feeds the watchdog", lambda: host.unit("WatchdogTimestampMonotonic") != fed)

        for restarts, signal in enumerate(["KILL", "STOP"], start=1):
            host.run(f"kill -{signal} {host.unit('MainPID')}")
            host.wait_until(f"systemctl show rds | grep -x NRestarts={restarts}")
            host.wait_until("systemctl is-active rds")
        self.assertIn("Watchdog timeout", host.run("journalctl -u rds"))
        self.assertEqual((host.ask("info")["incarnation"], host.run("stat -c %i /run/rds")), before)
        stream.assert_whole()

    def test_a_bad_config_stops_nothing_and_only_a_purge_drops_the_state(self) -> None:
        host = self.host
        pid = host.unit("MainPID")
        host.run(f"echo 'prot = 1' >>{CONFIG}")
        host.run("systemctl reload rds", status=1)
        host.get_newer_package()
        self.assertIn('did you mean "port"', host.install())
        self.assertEqual((host.unit("ActiveState"), host.unit("MainPID")), ("active", pid))

        host.run(f"sed -i /^prot/d {CONFIG}")
        stream = Stream(host, host)
        incarnation = host.ask("info")["incarnation"]
        host.run("dpkg --remove rds")
        self.assertFalse(host.succeeds(f"test -e /proc/{pid}"))
        host.install()
        self.assertEqual(host.ask("info")["incarnation"], incarnation)
        stream.assert_whole()

        host.run("systemctl disable --now rds")
        host.install()
        self.assertEqual(host.unit("ActiveState"), "inactive")
        host.run("dpkg --purge rds")
        self.assertEqual(host.run("find /run /etc -maxdepth 1 -name 'rds*'"), "")
