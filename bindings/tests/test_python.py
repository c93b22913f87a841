"""The blocking socket, from the installed wheel."""

import array
import errno
import importlib.metadata
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rds
from support import FORBIDDEN_PORT, PATIENCE, WithDaemon, wait_until

BLOCK = bytes(65536)


class Blocking(WithDaemon):
    def setUp(self):
        super().setUp()
        self.pool = ThreadPoolExecutor()
        self.addCleanup(self.pool.shutdown)
        self.a, self.b = self.bind(), self.bind()
        self.at_a, self.at_b = self.a.getsockname(), self.b.getsockname()

    def bind(self):
        sock = rds.Socket()
        self.addCleanup(sock.close)
        sock.settimeout(PATIENCE)
        return sock

    def congest(self):
        """Sends from a to b until that stays blocked, and returns how many were accepted."""
        self.a.send_buffer_size = 4096
        self.a.settimeout(0.25)
        sent = 0
        with self.assertRaises(TimeoutError):
            while sent < 2000:
                self.a.sendto(BLOCK, self.at_b)
                sent += 1
        self.a.settimeout(PATIENCE)
        return sent

    def test_a_port_that_the_policy_forbids_is_a_permission_error(self):
        with self.assertRaisesRegex(PermissionError, f"may not bind port {FORBIDDEN_PORT}"):
            rds.Socket(FORBIDDEN_PORT)

    def test_the_wheel_is_abi3_and_typed(self):
        self.assertIn("cp310-abi3", importlib.metadata.distribution("rds-sock").read_text("WHEEL"))
        package = Path(rds.__file__).parent
        self.assertTrue(package.is_relative_to(sys.prefix))
        self.assertTrue((package / "py.typed").exists() and (package / "_native.pyi").exists())

    def test_datagrams_arrive_whole_and_in_order(self):
        payloads = [b"", bytearray(b"a"), memoryview(b"abcd")[::2], array.array("I", [1, 2])]
        payloads.append(os.urandom(rds.MAX_DATAGRAM))
        for payload in payloads:
            self.assertEqual(self.a.sendto(payload, self.at_b), len(bytes(payload)))
        self.a.flush()
        for payload in payloads:
            self.assertEqual(self.b.recvfrom(), (bytes(payload), self.at_a))
        self.b.connect(f"{self.host}:{self.at_b[1]}")
        self.b.send(b"to itself")
        self.assertEqual(self.b.recvfrom(), (b"to itself", self.b.getpeername()))

    def test_a_datagram_that_does_not_fit_stays_queued(self):
        self.a.sendto(b"hello", self.at_b)
        with self.assertRaises(rds.BufferTooSmall) as caught:
            self.b.recv(4)
        self.assertEqual((caught.exception.needed, caught.exception.errno), (5, errno.EMSGSIZE))
        self.assertRaises(TypeError, self.b.recv_into, b"read-only")
        self.assertEqual(self.b.recv(5, socket.MSG_PEEK), b"hello")
        buffer = bytearray(6)
        self.assertEqual((self.b.recv_into(buffer), buffer), (5, b"hello\0"))
        self.assertRaises(BlockingIOError, self.b.recv, 5, socket.MSG_DONTWAIT)

    def test_failures_are_the_usual_exceptions(self):
        with self.assertRaisesRegex(ConnectionError, "start `rdsd`"):
            rds.Socket(path=self.directory / "absent")
        for number, call, *arguments in [
            (errno.EADDRINUSE, rds.Socket, self.at_a[1]),
            (errno.ENOTCONN, self.a.send, b""),
            (errno.EMSGSIZE, self.a.sendto, bytes(rds.MAX_DATAGRAM + 1), self.at_b),
            (errno.EINVAL, self.a.join_group, "no spaces"),
            (errno.EOPNOTSUPP, self.a.recv, 1, socket.MSG_OOB),
        ]:
            with self.assertRaises(OSError) as caught:
                call(*arguments)
            self.assertEqual(caught.exception.errno, number)
        self.assertRaises(socket.gaierror, self.a.sendto, b"", "no port")
        self.assertRaises(TypeError, self.a.sendto, "text", self.at_b)
        self.assertRaises(TypeError, self.a.sendto, 5, self.at_b)
        self.assertRaises(TypeError, self.a.sendto, b"", 4000)
        self.assertRaises(OverflowError, self.a.sendto, b"", (self.host, 65536))
        self.assertRaises(ValueError, self.a.settimeout, float("nan"))

    def test_a_timeout_is_waited_out(self):
        self.b.settimeout(0.25)
        started = time.monotonic()
        self.assertRaises(TimeoutError, self.b.recv)
        self.assertGreaterEqual(time.monotonic() - started, 0.25)

    def test_options_are_kept(self):
        options = dict(time_to_live=1.5, linger=2.5, send_buffer_size=5000, recv_buffer_size=6000)
        for name, value in options.items():
            setattr(self.a, name, value)
        self.assertEqual({name: getattr(self.a, name) for name in options}, options)

    def test_a_flush_raises_the_reports(self):
        good = self.a.send_with(b"", self.at_b, pinned_to=self.b.socket_id)
        bad = self.a.send_with(b"", self.at_b, pinned_to=self.a.socket_id)
        self.a.flush(self.at_a)
        with self.assertRaises(ConnectionRefusedError) as caught:
            self.a.flush()
        [report] = caught.exception.reports
        self.assertEqual((report.fate, bad in report, good in report), (rds.Fate.REFUSED, 1, 0))
        self.assertIn("another socket has that port", str(report))

    def test_waiting_datagrams_can_be_cancelled(self):
        self.congest()
        self.assertRaises(TimeoutError, self.a.flush, timeout=0.01)
        self.a.cancel_sent_to(self.at_b)
        self.assertEqual(self.a.take_report().fate, rds.Fate.CANCELLED)

    def test_the_descriptor_tells_of_input_and_room(self):
        self.assertEqual(select.select([self.b], [], [], 0)[0], [])
        sent = self.congest()
        self.a.setblocking(False)
        with self.assertRaises(rds.Congested) as caught:
            self.a.sendto(BLOCK, self.at_b)
        self.assertEqual(caught.exception.destination, self.at_b)
        for _ in range(sent):
            self.assertTrue(select.select([self.b], [], [], PATIENCE)[0])
            self.b.recv()
        while (room := self.a.take_room()) is None:
            self.assertTrue(select.select([self.a], [], [], PATIENCE)[0])
        self.assertEqual(room, self.at_b)

    def test_services_groups_and_watches(self):
        self.assertRaises(rds.UnknownName, self.a.sendto, b"", "service/db")
        self.b.register_service("db")
        self.b.join_group("all")
        for destination in ("service/db", f"service/db@{self.host}", "group/all"):
            self.a.sendto(b"x", destination)
            group = self.a.resolve(destination)[0] if destination == "group/all" else None
            self.assertEqual(
                self.b.receive(), rds.Datagram(b"x", self.at_a, self.a.socket_id, group)
            )
        self.a.watch_peer(self.host)
        self.assertEqual(self.a.receive(), rds.Event(rds.EventKind.PEER_UP, host=self.host))
        self.a.watch_peer(self.host, False)
        gone = rds.Event(rds.EventKind.SOCKET_CLOSED, None, self.at_b, self.b.socket_id)
        self.a.watch_socket(self.at_b, self.b.socket_id)
        self.b.close()
        while self.a.receive() != gone:
            pass

    def test_a_send_that_timed_out_leaves_no_answer_for_the_next(self):
        self.a.settimeout(0.01)
        with self.daemon_stopped():
            self.assertRaises(TimeoutError, self.a.sendto, b"early", "service/db")
        self.a.settimeout(PATIENCE)
        # Once this is answered, so is the question before it.
        self.assertRaises(rds.UnknownName, self.a.resolve, "service/other")
        self.b.register_service("db")
        self.a.sendto(b"late", "service/db")
        self.assertEqual(self.b.recv(), b"late")

    def test_threads_run_while_others_wait(self):
        def drain(count):
            return [self.b.recv()[0] for _ in range(count)]

        readers = [self.pool.submit(drain, 100) for _ in range(2)]
        self.a.send_buffer_size = self.b.recv_buffer_size = 4096
        for number in range(200):
            self.a.sendto(bytes([number]) * 65536, self.at_b)
        received = [number for reader in readers for number in reader.result(PATIENCE)]
        self.assertCountEqual(received, range(200))

    def test_a_wait_does_not_hold_the_gil(self):
        # A wait that let go only between its slices would allow a turn for each of those.
        self.b.settimeout(1)
        waiting, turns = self.pool.submit(self.b.recv), 0
        while not waiting.done():
            time.sleep(0.001)
            turns += 1
        self.assertGreater(turns, 40)

    def test_closing_ends_another_threads_wait_and_frees_the_port(self):
        started = threading.Event()
        waiting = self.pool.submit(lambda: (started.set(), self.b.recv()))
        started.wait()
        self.b.close()
        self.assertEqual(waiting.exception(PATIENCE).errno, errno.EBADF)
        self.assertEqual(self.b.fileno(), -1)
        rds.Socket(self.at_b[1])
        # Nothing refers to that one, so it is closed too.
        rds.Socket(self.at_b[1]).close()

    def test_ctrl_c_ends_each_kind_of_wait(self):
        fill = "s.send_buffer_size = 4096\nfor _ in range(2000): s.sendto(bytes(65536), to)"
        flush = f"s.settimeout(0.05)\ntry: exec({fill!r})\nexcept TimeoutError: s.settimeout(None)"
        for prepare, wait in [("", "s.recv()"), ("", fill), (flush, "s.flush()")]:
            program = f"import rds\ns = rds.Socket()\nto = s.getsockname()\n{prepare}\n"
            program += "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
            program += f"print(flush=True)\n{wait}"
            pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
            with (
                self.subTest(wait),
                subprocess.Popen([sys.executable, "-c", program], **pipes) as p,
            ):
                try:
                    p.stdout.readline()
                    stat = Path(f"/proc/{p.pid}/stat")
                    wait_until(lambda stat=stat: stat.read_text().rsplit(") ")[-1][0] == "S")
                    p.send_signal(signal.SIGINT)
                    self.assertIn("KeyboardInterrupt", p.communicate(timeout=PATIENCE)[1])
                finally:
                    p.kill()

    def test_a_signal_handler_may_close_the_socket_that_waits(self):
        previous = signal.signal(signal.SIGALRM, lambda *_: self.b.close())
        self.addCleanup(signal.signal, signal.SIGALRM, previous)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        self.assertRaisesRegex(OSError, "closed", self.b.recv)

    def test_a_forked_child_leaves_the_socket_to_its_parent(self):
        if (child := os.fork()) == 0:
            try:
                self.assertRaisesRegex(OSError, "fork", self.a.sendto, b"child", self.at_b)
                self.a.close()
                os._exit(0)
            finally:
                os._exit(1)
        self.assertEqual(os.waitpid(child, 0)[1], 0)
        self.a.sendto(b"parent", self.at_b)
        self.assertEqual(self.b.recv(), b"parent")

    def test_a_wait_outlasts_the_daemon(self):
        waiting = self.pool.submit(self.b.recv)
        self.kill_daemon()
        self.start_daemon()
        self.a.sendto(b"again", self.at_b)
        self.assertEqual(waiting.result(PATIENCE), b"again")
