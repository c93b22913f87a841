#!/usr/bin/env python3
"""Checks of librds_preload.so that have no counterpart on a kernel. Each fails by an exception.

usage: preload_checks.py CHECK LOCAL [ARGUMENT]...
"""

import errno
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from socket import MSG_DONTWAIT

import socket_calls
from socket_calls import AF_RDS, CASE_SECONDS, attempt, bound, pair, polled, until

STREAM_PORT = 4000


def no_daemon(local: str) -> None:
    for _ in range(2):
        assert attempt(bound) == "EADDRNOTAVAIL"


def unknown_descriptors_fail(local: str) -> None:
    sock = bound()
    ours, theirs = socket.socketpair()
    socket.send_fds(ours, [b"x"], [sock.fileno()])
    [passed] = socket.recv_fds(theirs, 1, 1)[1]
    assert attempt(os.read, passed, 1) == attempt(os.write, passed, b"x") == "ENOTCONN"
    assert select.select([passed], [], [], 0)[0]
    cat = subprocess.run(["cat"], stdin=sock.fileno(), capture_output=True, env={})
    assert os.strerror(errno.ENOTCONN).encode() in cat.stderr, cat


def epoll_wakes_only_for_input(local: str) -> None:
    sender, receiver = pair()
    epoll, events = select.epoll(), []
    sleeper = threading.Thread(target=lambda: events.extend(epoll.poll()), daemon=True)
    sleeper.start()
    assert until(lambda: Path(f"/proc/self/task/{sleeper.native_id}/wchan").read_text() != "0")
    epoll.register(receiver, select.EPOLLIN)
    sender.send(b"x")
    sleeper.join()
    assert events == [(receiver.fileno(), select.EPOLLIN)]
    receiver.recv(1)
    epoll.modify(receiver, select.EPOLLIN)
    assert not select.select([epoll], [], [], 0)[0]
    assert attempt(epoll.register, receiver) == "EEXIST"
    epoll.unregister(receiver)
    assert attempt(epoll.modify, receiver, select.EPOLLIN) == "ENOENT"


def paused_daemon(local: str, absent: str, daemon: str) -> None:
    """No call waits, and each send that follows POLLOUT is accepted, wherever its ring stands."""
    socket_calls.ABSENT = absent
    pairs = [pair() for _ in range(16)]
    for warm_up, (sender, receiver) in enumerate(pairs, 24):
        for _ in range(warm_up):
            sender.send(bytes(1024))
            receiver.recv(1024)
    os.kill(int(daemon), signal.SIGSTOP)
    assert until(lambda: ") T " in Path(f"/proc/{daemon}/stat").read_text())
    counts = []
    for sender, receiver in pairs:
        count = 0
        while polled(sender, select.POLLOUT):
            result = attempt(sender.send, bytes(1024), MSG_DONTWAIT)
            if result == "ENOBUFS":
                break
            assert result == 1024, f"{result} after POLLOUT and {count} datagrams"
            count += 1
        counts.append(count)
        assert attempt(receiver.recv, 1, MSG_DONTWAIT) == "EAGAIN"
        while (result := attempt(receiver.sendto, bytes(9999), MSG_DONTWAIT, (absent, 9))) == 9999:
            pass
        assert result == "EAGAIN" and not polled(receiver, select.POLLOUT)
    threading.Timer(0.1, os.kill, (int(daemon), signal.SIGCONT)).start()
    for (sender, receiver), count in sorted(zip(pairs, counts, strict=True), key=lambda it: it[1]):
        assert select.select([], [sender], [])[1]
        assert socket_calls.drain(receiver, count) == count > 0


def inet6(local: str, peer: str) -> None:
    """Python's own addresses for AF_RDS are IPv4's."""

    def bound6(ip: str) -> socket.socket:
        fd = socket.socket(AF_RDS, socket.SOCK_SEQPACKET).detach()
        sock = socket.socket(socket.AF_INET6, socket.SOCK_SEQPACKET, 0, fd)
        sock.bind((ip, 0))
        return sock

    for ip in (local, "::1"):
        sender, receiver = bound6(ip), bound6(ip)
        sender.sendto(b"x", receiver.getsockname())
        assert receiver.recvfrom(9) == (b"x", (ip, sender.getsockname()[1], 0, 0))
    sock = bound6(local)
    sock.sendto(b"", (peer, 0))
    assert sock.recvfrom(9) == (b"", (peer, 0, 0, 0))
    assert attempt(sock.sendto, b"", ("::ffff:127.0.0.1", 9)) == "ENOTSUP"
    assert attempt(bound6, peer) == "EADDRNOTAVAIL"


def low_descriptors() -> list[int]:
    return [fd for fd in range(256) if os.path.lexists(f"/proc/self/fd/{fd}")]


def echo(local: str) -> None:
    """Sleeps in epoll, and returns each datagram, until an empty one."""
    sock, epoll = bound(STREAM_PORT), select.epoll()
    epoll.register(sock, select.EPOLLIN)
    at_first = low_descriptors()
    print("bound", flush=True)
    while epoll.poll():
        datagram, sender = sock.recvfrom(2048)
        sock.sendto(datagram, sender)
        if not datagram:
            break
    # The descriptors of a daemon that has restarted are as safe as the first one's.
    assert low_descriptors() == at_first
    os.closerange(epoll.fileno() + 1, 1 << 20)
    sock.sendto(b"x", sock.getsockname())
    assert epoll.poll() and sock.recv(9) == b"x"


def stream(local: str, peer: str) -> None:
    """Sends to `echo` until its input ends, and prints a dot for each 1,000 that are back."""
    sock = bound()
    sent = 0

    def send() -> None:
        nonlocal sent
        while not select.select([sys.stdin], [], [], 0)[0]:
            sock.sendto(b"%1000d" % sent, (peer, STREAM_PORT))
            sent += 1
            if sent % 50 == 0:
                time.sleep(0.001)
        sock.sendto(b"", (peer, STREAM_PORT))

    threading.Thread(target=send, daemon=True).start()
    received = 0
    while datagram := sock.recv(2048):
        assert int(datagram) == received
        received += 1
        if received % 1000 == 0:
            print(end=".", flush=True)
    assert received == sent


if __name__ == "__main__":
    check, socket_calls.LOCAL, *arguments = sys.argv[1:]
    # A call that waits when it should not ends the check.
    signal.alarm(2 * CASE_SECONDS)
    globals()[check](socket_calls.LOCAL, *arguments)
