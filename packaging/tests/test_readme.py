"""Every command of the README, as an ordinary user on the two hosts that it names."""

import unittest

from hosts import PACKAGE, Job, two_hosts
from pages import Page, look_at_top

USER = "alice"


class Readme(unittest.TestCase):
    def test_every_command(self) -> None:
        self.page = Page(self, "README.md")
        self.page.is_run_by(".ci/run", "demo")
        self.page.is_run_by(".ci/run", "cargo test")
        self.page.is_run_by(".ci/run", "cargo install")
        self.hosts = self.one, self.two = two_hosts(self, systemd=True)
        for host in self.hosts:
            # The package's two programs stand for those that cargo would install.
            host.run(
                f"useradd --create-home {USER}; dpkg-deb --extract rds_*.deb unpacked\n"
                "install unpacked/usr/bin/* /usr/local/bin"
            )
        self.as_a_cluster(self.between_two_hosts())
        self.with_kernels()
        self.as_a_service()
        self.page.assert_all_run()

    def between_two_hosts(self) -> list[str]:
        page, one, two = self.page, self.one, self.two
        self.assertIn("preferred", one.run(page.next("keygen"), USER))
        two.put("key", one.get(f"~{USER}/key"), USER)

        second = page.next("rdsd").removesuffix("&")
        daemons = [two.start(second, USER).wait_for("ready")]
        receiver = two.start(page.next("recv"), USER).wait_for("listening on")
        first = page.next("rdsd").removesuffix("&")
        daemons += [one.start(first, USER).wait_for("ready")]
        one.run(page.next("send"), USER)
        lines = receiver.wait_for("\n1000000\n").stop().splitlines()[1:]
        self.assertTrue(lines == [str(number + 1) for number in range(1_000_000)])
        stop_all(daemons)
        return [first, second]

    def as_a_cluster(self, rdsd: list[str]) -> None:
        page, one, two = self.page, self.one, self.two
        daemons = [
            host.start(f"{command} --join {one.address}", USER).wait_for("ready")
            for host, command in zip(self.hosts, rdsd, strict=True)
        ]
        two.wait_for_nodes(2, USER)
        receiver = two.start(page.next("recv"), USER).wait_for("listening on")
        one.run(page.next("service/"), USER)
        one.run(page.next("group/"), USER)
        lines = receiver.wait_for("changed").stop().splitlines()[1:]
        self.assertEqual(lines, ["debit 40", "page 17 changed"])
        stop_all(daemons)

    def with_kernels(self) -> None:
        """Only as far as the call at the kernel's port. The lab has the real kernel."""
        listen = (
            "import socket; server = socket.create_server(('10.0.0.9', 16385)); "
            "print('listening'); print('called by', server.accept()[1][0])"
        )
        self.two.run("ip address add 10.0.0.9/24 dev eth0")
        kernel = self.two.start(f'python3 -uc "{listen}"').wait_for("listening")
        daemon = self.one.start(self.page.next("linux-tcp"), USER).wait_for("ready")
        self.one.start("rds-cli send 10.0.0.9:4000 hello", USER)
        kernel.wait_for("called by 10.0.0.1")
        daemon.stop()

    def as_a_service(self) -> None:
        page, host = self.page, self.two
        page.is_run_by("packaging/check", "build-deb")
        host.put(f"target/deb/{PACKAGE.name}", PACKAGE.read_bytes(), USER)
        host.run(f"rm /usr/local/bin/rds*; echo '{USER} ALL=NOPASSWD: ALL' >/etc/sudoers")
        host.run(page.next("apt install"), USER)
        self.assertEqual(host.unit("ActiveState"), "active")
        self.assertIn("127.0.0.1", host.run(page.next("doctor"), USER))
        look_at_top(host, page.next("top"), "127.0.0.1", USER)


def stop_all(daemons: list[Job]) -> None:
    for daemon in daemons:
        daemon.stop()
