#!/usr/bin/env python3
"""Makes socket calls on AF_RDS, and prints one line a case: `name: result`.

usage: socket_calls.py LOCAL ABSENT [CASE]...

LOCAL is an IPv4 address of this host outside 127/8, where a receiver can be congested. ABSENT is
one that nobody has, so what is sent there stays in the send buffer. No line depends on either, or
on timing, so the kernel's output can be compared with that of librds_preload.so.
"""

import ctypes
import errno
import fcntl
import os
import select
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from socket import MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC, SO_RCVBUF, SO_SNDBUF, SOL_SOCKET
from typing import Any

AF_RDS, SOL_RDS = 21, 276
CANCEL_SENT_TO, GET_MR, FREE_MR, RECVERR = 1, 2, 3, 5
CONG_MONITOR, GET_MR_FOR_DEST, TRANSPORT = 6, 7, 8
RXPATH_LATENCY, TRANSPORT_TCP, SO_TIMESTAMP = 10, 2, 29
CMSG_RDMA_ARGS, CMSG_RDMA_DEST, CMSG_RDMA_MAP, CMSG_ATOMIC_FADD = 1, 2, 3, 6
COUNTERS, CONNECTIONS, SEND_MESSAGES, RETRANS_MESSAGES = 10000, 10001, 10003, 10004
RECV_MESSAGES, SOCKETS, TCP_SOCKETS = 10005, 10006, 10007
SET_TOS, GET_TOS = 0x89E0, 0x89E1
MIB = 1 << 20

CASE_SECONDS = 15
# How long a wait for something that must happen may take, and how long a call must stay blocked.
PATIENCE, PAUSE = 5.0, 0.2

LOCAL, ABSENT = "", ""
# The whole process's symbols, so that a preloaded library's come first.
libc = ctypes.CDLL(None, use_errno=True)
Socket = socket.socket
Case = Callable[[], object]
CASES: dict[str, Case] = {}


def case(function: Case) -> Case:
    CASES[function.__name__] = function
    return function


def attempt(call: Callable[..., object], *args: object) -> object:
    """The call's result, or the name of its errno."""
    try:
        result = call(*args)
    except OSError as error:
        return errno.errorcode.get(error.errno or 0, repr(error))
    return "ok" if result is None else result


def c(name: str, *args: object) -> int | str:
    """Calls libc directly: Python checks arguments, and retries after EINTR."""
    result: int = getattr(libc, name)(*args)
    return errno.errorcode[ctypes.get_errno()] if result < 0 else result


def size(value: int) -> ctypes.c_size_t:
    return ctypes.c_size_t(value)


def sockaddr(ip: str, port: int, family: int = socket.AF_INET) -> bytes:
    return struct.pack("H", family) + struct.pack("!H4s8x", port, socket.inet_aton(ip))


def sockaddr6(ip: str, port: int) -> bytes:
    address = socket.inet_pton(socket.AF_INET6, ip)
    return struct.pack("H", socket.AF_INET6) + struct.pack("!H4x16s4x", port, address)


def unbound() -> Socket:
    return Socket(AF_RDS, socket.SOCK_SEQPACKET)


def bound(port: int = 0) -> Socket:
    sock = unbound()
    sock.bind((LOCAL, port))
    return sock


def pair() -> tuple[Socket, Socket]:
    """A sender that is connected to a receiver."""
    sender, receiver = bound(), bound()
    sender.connect(receiver.getsockname())
    return sender, receiver


def holding(*datagrams: bytes) -> Socket:
    """A socket that has been sent these, and is readable."""
    sender, receiver = pair()
    for datagram in datagrams:
        sender.send(datagram)
    until(lambda: attempt(receiver.recv, 1, MSG_PEEK | MSG_DONTWAIT) != "EAGAIN")
    KEPT.append(sender)
    return receiver


# Closing a socket cancels what it has sent.
KEPT: list[Socket] = []


def until(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def later(action: Callable[[], object]) -> None:
    threading.Timer(PAUSE, action).start()


def set_timeout(sock: Socket, option: int) -> None:
    sock.setsockopt(SOL_SOCKET, option, struct.pack("ll", 0, int(PAUSE * 1e6)))


def timed(call: Callable[..., object], *args: object) -> object:
    start = time.monotonic()
    result = attempt(call, *args)
    return result, "waited" if time.monotonic() - start > PAUSE / 2 else "at once"


def polled(sock: Socket, mask: int, seconds: float = 0) -> list[str]:
    poll = select.poll()
    poll.register(sock, mask)
    bits = sum(bits for _, bits in poll.poll(seconds * 1000))
    names = ["IN", "PRI", "OUT", "ERR", "HUP", "NVAL", "RDNORM", "WRNORM"]
    return [name for name in names if bits & getattr(select, "POLL" + name)]


def quiet() -> Socket:
    """A socket that other ports' congestion does not make readable."""
    sock = bound()
    sock.setsockopt(SOL_RDS, CONG_MONITOR, 1)
    return sock


def send_to(sock: Socket, data: bytes = b"x") -> None:
    KEPT.append(bound())
    KEPT[-1].sendto(data, sock.getsockname())


def full() -> Socket:
    """A socket whose send buffer is full of datagrams for ABSENT, port 4000.

    No case blocks in a send to ABSENT: whether the kernel then awaits a handshake varies by port.
    """
    sock = quiet()
    sock.setsockopt(SOL_SOCKET, SO_SNDBUF, 8192)
    for _ in range(2):
        sock.sendto(bytes(4096), MSG_DONTWAIT, (ABSENT, 4000))
    return sock


def cancel(sock: Socket, port: int = 4000) -> None:
    sock.setsockopt(SOL_RDS, CANCEL_SENT_TO, sockaddr(ABSENT, port))


def congested(monitor: bool = False) -> tuple[Socket, Socket, int]:
    """A sender that was just refused, its receiver, and how many datagrams were accepted."""
    sender, receiver = pair()
    receiver.setsockopt(SOL_SOCKET, SO_RCVBUF, 8192)
    sender.setsockopt(SOL_RDS, CONG_MONITOR, monitor)
    for accepted in range(16384):
        polled(sender, select.POLLOUT, PATIENCE)
        result = attempt(sender.send, bytes(1024), MSG_DONTWAIT)
        if result == "ENOBUFS":
            return sender, receiver, accepted
        if result != 1024:
            raise RuntimeError(f"{result} before ENOBUFS")
        # Slowly at first, so that little is on its way when the kernel's port turns congested.
        if accepted < 20:
            time.sleep(0.005)
    raise RuntimeError("never congested")


def drain(sock: Socket, count: int) -> int:
    return sum(len(sock.recv(1024)) == 1024 for _ in range(count))


def info(sock: Socket, table: int, room: int = MIB) -> tuple[int | str, int, bytes]:
    buffer, length = ctypes.create_string_buffer(room), ctypes.c_int(room)
    result = c("getsockopt", sock.fileno(), SOL_RDS, table, buffer, ctypes.byref(length))
    return result, length.value, buffer.raw[: length.value]


def records(sock: Socket, table: int, layout: str) -> list[tuple[Any, ...]]:
    return list(struct.iter_unpack(layout, info(sock, table)[2]))


def port_bytes(sock: Socket) -> bytes:
    return struct.pack("!H", sock.getsockname()[1])


def in_child(work: Callable[[], object]) -> Callable[[], str]:
    """Forks. The function returned awaits the child, and gives its result."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.write(writer, str(attempt(work)).encode())
        finally:
            os._exit(0)
    os.close(writer)

    def result() -> str:
        os.waitpid(pid, 0)
        return os.read(reader, 4096).decode()

    return result


def interrupt_soon(restart: bool = False) -> None:
    """Signals this thread again and again, in case the first comes before the call."""
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGALRM, not restart)
    signal.setitimer(signal.ITIMER_REAL, PAUSE / 4, PAUSE / 4)


class IoVec(ctypes.Structure):
    _fields_ = (("base", ctypes.c_void_p), ("len", ctypes.c_size_t))


class MMsgHdr(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_void_p),
        ("namelen", ctypes.c_uint),
        ("iov", ctypes.POINTER(IoVec)),
        ("iovlen", ctypes.c_size_t),
        ("control", ctypes.c_void_p),
        ("controllen", ctypes.c_size_t),
        ("flags", ctypes.c_int),
        ("padding", ctypes.c_int),
        ("len", ctypes.c_uint),
    )


def headers(buffers: list[Any]) -> Any:
    vectors = [ctypes.pointer(IoVec(ctypes.addressof(each), len(each))) for each in buffers]
    return (MMsgHdr * len(buffers))(*(MMsgHdr(iov=vector, iovlen=1) for vector in vectors))


# Making a socket


@case
def socket_identity() -> object:
    sock = unbound()
    options = (socket.SO_DOMAIN, socket.SO_TYPE, socket.SO_PROTOCOL, socket.SO_ERROR)
    return [sock.getsockopt(SOL_SOCKET, option) for option in options]


@case
def socket_of_another_type() -> object:
    return [c("socket", AF_RDS, kind, 0) for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM)]


@case
def socket_of_another_protocol() -> object:
    return c("socket", AF_RDS, socket.SOCK_SEQPACKET, 1)


@case
def socket_flags() -> object:
    def flags(asked: int) -> tuple[bool, bool]:
        fd = libc.socket(AF_RDS, socket.SOCK_SEQPACKET | asked, 0)
        return os.get_blocking(fd), os.get_inheritable(fd)

    return flags(0), flags(socket.SOCK_NONBLOCK), flags(socket.SOCK_CLOEXEC)


@case
def socket_is_a_socket_to_fstat() -> object:
    sock = bound()
    return oct(os.fstat(sock.fileno()).st_mode & 0o170000)


@case
def socketpair() -> object:
    return attempt(socket.socketpair, AF_RDS, socket.SOCK_SEQPACKET)


@case
def listen_accept_shutdown() -> object:
    sock = bound()
    accepted = c("accept", sock.fileno(), None, None)
    return attempt(sock.listen), accepted, attempt(sock.shutdown, socket.SHUT_RDWR)


@case
def closed_descriptor() -> object:
    fd = bound().detach()
    os.close(fd)
    return c("send", fd, b"x", size(1), 0), c("close", fd)


@case
def other_sockets_are_untouched() -> object:
    os.close(bound().detach())
    left, right = socket.socketpair()
    return os.write(left.fileno(), b"unix"), right.recv(9), left.getsockname()


# Binding, connecting and names


@case
def bind_any_port() -> object:
    ip, port = bound().getsockname()
    return ip == LOCAL, port > 1


@case
def bind_chosen_ports() -> object:
    return [bound(port).getsockname()[1] for port in (2, 80, 65535)]


@case
def bind_port_1() -> object:
    return attempt(unbound().bind, (LOCAL, 1))


@case
def bind_twice() -> object:
    return attempt(bound().bind, (LOCAL, 0))


@case
def bind_port_in_use() -> object:
    holder, sock = bound(), unbound()
    sock.setsockopt(SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return attempt(sock.bind, holder.getsockname()), attempt(sock.bind, (LOCAL, 0))


@case
def bind_after_close() -> object:
    with bound() as first:
        name = first.getsockname()
    return attempt(unbound().bind, name)


@case
def bind_no_unicast_address() -> object:
    return [attempt(unbound().bind, (ip, 0)) for ip in ("0.0.0.0", "255.255.255.255", "224.0.0.1")]


@case
def bind_foreign_address() -> object:
    return attempt(unbound().bind, (ABSENT, 0))


@case
def bind_malformed_address() -> object:
    sock = unbound()
    short = c("bind", sock.fileno(), sockaddr(LOCAL, 0), 8)
    return short, c("bind", sock.fileno(), sockaddr(LOCAL, 0, socket.AF_UNIX), 16)


@case
def bind_mapped_address() -> object:
    sock = unbound()
    result = c("bind", sock.fileno(), sockaddr6("::ffff:" + LOCAL, 0), 28)
    return result, sock.getsockname()[0] == LOCAL


@case
def bind_loopback() -> object:
    sock = unbound()
    sock.bind(("127.0.0.1", 0))
    sock.sendto(b"x", sock.getsockname())
    data, source = sock.recvfrom(9)
    return data, source[0], sock.getsockname()[0]


@case
def name_when_unbound() -> object:
    return unbound().getsockname()


@case
def name_when_only_connected() -> object:
    sock = unbound()
    sock.connect((LOCAL, 4000))
    return sock.getsockname()


@case
def name_into_short_buffer() -> object:
    sock, name, length = bound(), ctypes.create_string_buffer(b"\xff" * 16), ctypes.c_int(2)
    return c("getsockname", sock.fileno(), name, ctypes.byref(length)), length.value, name.raw[:4]


@case
def peer_name_when_unconnected() -> object:
    return attempt(bound().getpeername)


@case
def connect_again() -> object:
    sender, receiver = bound(), bound()
    sender.connect((ABSENT, 4000))
    sender.connect(receiver.getsockname())
    return sender.getpeername() == receiver.getsockname(), sender.send(b"x"), receiver.recv(9)


@case
def connect_no_unicast_address() -> object:
    return [attempt(bound().connect, (ip, 9)) for ip in ("0.0.0.0", "255.255.255.255", "224.0.0.1")]


@case
def connect_malformed_address() -> object:
    sock = bound()
    short = c("connect", sock.fileno(), sockaddr(LOCAL, 9), 8)
    return short, c("connect", sock.fileno(), sockaddr(LOCAL, 9, socket.AF_UNSPEC), 16)


@case
def connect_does_not_filter() -> object:
    sock = bound()
    sock.connect((LOCAL, 4000))
    send_to(sock, b"stranger")
    return sock.recv(9)


# Sending


@case
def sendto_and_recvfrom() -> object:
    sender, receiver = bound(), bound()
    sent = sender.sendto(b"hello", receiver.getsockname())
    data, source = receiver.recvfrom(9)
    return sent, data, source == sender.getsockname()


@case
def sendto_overrides_connect() -> object:
    (sender, _receiver), other = pair(), bound()
    return sender.sendto(b"x", other.getsockname()), other.recv(9)


@case
def send_when_unbound() -> object:
    return attempt(unbound().sendto, b"x", (LOCAL, 4000))


@case
def send_when_unconnected() -> object:
    return attempt(bound().send, b"x")


@case
def send_empty() -> object:
    sender, receiver = pair()
    sent = sender.send(b"")
    data, source = receiver.recvfrom(9)
    return sent, data, source == sender.getsockname()


@case
def send_keeps_order_and_bounds() -> object:
    sender, receiver = pair()
    datagrams = [bytes([length]) * length for length in range(200)]
    for datagram in datagrams:
        sender.send(datagram)
    return [receiver.recv(999) for _ in datagrams] == datagrams


@case
def send_with_other_flags() -> object:
    sender, _receiver = pair()
    flags = (socket.MSG_NOSIGNAL, socket.MSG_MORE, socket.MSG_OOB, socket.MSG_EOR)
    return [attempt(sender.send, b"x", flag) for flag in flags]


@case
def send_to_no_unicast_address() -> object:
    ips = ("0.0.0.0", "255.255.255.255", "224.0.0.1")
    return [attempt(bound().sendto, b"x", (ip, 9)) for ip in ips]


@case
def send_to_malformed_address() -> object:
    sock = bound()
    names = (sockaddr(LOCAL, 9)[:8], sockaddr(LOCAL, 9, socket.AF_UNIX), sockaddr6("::1", 9)[:20])
    return [c("sendto", sock.fileno(), b"x", size(1), 0, name, len(name)) for name in names]


@case
def send_to_other_family() -> object:
    sock = bound()
    return c("sendto", sock.fileno(), b"x", size(1), 0, sockaddr6("::1", 9), 28)


@case
def send_checks_flags_then_name_then_binding() -> object:
    sock, name = unbound(), ("0.0.0.0", 9)
    return attempt(sock.sendto, b"x", socket.MSG_MORE, name), attempt(sock.sendto, b"x", name)


@case
def send_to_unbound_port() -> object:
    sock = quiet()
    sent = sock.sendto(b"x", (LOCAL, 4001))
    return sent, polled(sock, select.POLLIN, PAUSE), sock.getsockopt(SOL_SOCKET, socket.SO_ERROR)


@case
def send_to_absent_host() -> object:
    sock = quiet()
    return sock.sendto(b"x", MSG_DONTWAIT, (ABSENT, 4000)), polled(sock, select.POLLIN, PAUSE)


@case
def send_from_null() -> object:
    sender, _receiver = pair()
    return c("send", sender.fileno(), None, size(8), 0)


@case
def ping() -> object:
    sock = bound()
    sock.sendto(b"", (LOCAL, 0))
    data, (ip, port) = sock.recvfrom(9)
    return data, ip == LOCAL, port


@case
def ping_does_not_echo() -> object:
    sock = bound()
    return sock.sendto(b"payload", (LOCAL, 0)), sock.recv(9)


@case
def sendmsg_gathers() -> object:
    sender, receiver = pair()
    return sender.sendmsg([b"ab", b"", b"cde"]), receiver.recv(9)


@case
def sendmsg_unknown_control() -> object:
    sender, _receiver = pair()
    return attempt(sender.sendmsg, [b"x"], [(SOL_RDS, 99, bytes(8))])


@case
def sendmsg_control_of_another_level() -> object:
    sender, receiver = pair()
    return sender.sendmsg([b"x"], [(socket.IPPROTO_IP, 99, bytes(8))]), receiver.recv(9)


@case
def sendmmsg_of_one() -> object:
    (sender, receiver), buffers = pair(), [ctypes.create_string_buffer(b"abc", 3)]
    batch = headers(buffers)
    return c("sendmmsg", sender.fileno(), batch, 1, 0), batch[0].len, receiver.recv(9)


@case
def sendmmsg_of_two() -> object:
    # The kernel adds MSG_BATCH to all but the last, and RDS refuses that flag.
    (sender, _receiver), buffers = pair(), [ctypes.create_string_buffer(3) for _ in range(2)]
    return c("sendmmsg", sender.fileno(), headers(buffers), 2, 0)


@case
def write_and_writev() -> object:
    sender, _receiver = pair()
    return attempt(os.write, sender.fileno(), b"x"), attempt(os.writev, sender.fileno(), [b"x"])


# Receiving


@case
def recv_nothing() -> object:
    return attempt(bound().recv, 9, MSG_DONTWAIT), attempt(unbound().recv, 9, MSG_DONTWAIT)


@case
def recv_nonblocking_by_fcntl() -> object:
    sock = bound()
    fcntl.fcntl(sock, fcntl.F_SETFL, os.O_NONBLOCK)
    return attempt(sock.recv, 9), bool(fcntl.fcntl(sock, fcntl.F_GETFL) & os.O_NONBLOCK)


@case
def recv_nonblocking_by_ioctl() -> object:
    sock = unbound()
    sock.setblocking(False)
    sock.bind((LOCAL, 0))
    refused = attempt(sock.recv, 9)
    sock.setblocking(True)
    later(lambda: send_to(sock))
    return refused, sock.recv(9)


@case
def recv_truncates() -> object:
    sock = holding(b"abcdef", b"next")
    return sock.recvmsg(2)[:3], sock.recvmsg(4)[:3]


@case
def recv_true_length() -> object:
    sock, buffer = holding(b"abcdef"), bytearray(2)
    return sock.recv_into(buffer, 2, MSG_TRUNC), bytes(buffer)


@case
def recv_into_nothing_consumes() -> object:
    sock = holding(b"first", b"second")
    return c("recv", sock.fileno(), None, size(0), 0), sock.recv(9)


@case
def peek() -> object:
    sock = holding(b"first", b"second")
    return sock.recv(2, MSG_PEEK), sock.recv(9, MSG_PEEK), sock.recv(9), sock.recv(9)


@case
def peek_measures() -> object:
    sock = holding(b"abcdef")
    return c("recv", sock.fileno(), None, size(0), MSG_PEEK | MSG_TRUNC), sock.recv(9)


@case
def recv_out_of_band() -> object:
    sock = holding(b"x")
    return sock.recv(9, socket.MSG_OOB), sock.recv(9)


@case
def recv_error_queue() -> object:
    return attempt(holding(b"x").recv, 9, socket.MSG_ERRQUEUE)


@case
def recv_ignores_waitall() -> object:
    return holding(b"ab", b"cd").recv(4, socket.MSG_WAITALL)


@case
def recvfrom_name_length() -> object:
    def length_after(room: int) -> int:
        sock, name, length = holding(b"x"), ctypes.create_string_buffer(128), ctypes.c_int(room)
        c("recvfrom", sock.fileno(), None, size(0), 0, name, ctypes.byref(length))
        return length.value

    return length_after(128), length_after(4)


@case
def recvmsg_scatters() -> object:
    buffers = [bytearray(2), bytearray(0), bytearray(4)]
    return holding(b"abcde").recvmsg_into(buffers)[:3], [bytes(each) for each in buffers]


@case
def recvmsg_timestamp() -> object:
    sock = bound()
    sock.setsockopt(SOL_SOCKET, SO_TIMESTAMP, 1)
    send_to(sock)
    return [(level, kind, len(data)) for level, kind, data in sock.recvmsg(9, 99)[1]]


@case
def recvmmsg() -> object:
    sock, buffers = holding(b"a", b"bcdef"), [ctypes.create_string_buffer(3) for _ in range(2)]
    batch = headers(buffers)
    count = c("recvmmsg", sock.fileno(), batch, 2, 0, None)
    return count, [(each.len, each.flags) for each in batch], [each.value for each in buffers]


@case
def recvmmsg_takes_what_there_is() -> object:
    sock, buffers = holding(b"a"), [ctypes.create_string_buffer(3) for _ in range(2)]
    return [c("recvmmsg", sock.fileno(), headers(buffers), 2, MSG_DONTWAIT, None) for _ in "12"]


@case
def read() -> object:
    sock = holding(b"abcdef", b"next")
    return os.read(sock.fileno(), 2), os.read(sock.fileno(), 9)


@case
def read_nothing_consumes_nothing() -> object:
    sock = holding(b"first")
    return c("read", sock.fileno(), None, size(0)), attempt(sock.recv, 9, MSG_DONTWAIT)


@case
def readv() -> object:
    sock, buffers = holding(b"abcde"), [bytearray(2), bytearray(3)]
    return os.readv(sock.fileno(), buffers), [bytes(each) for each in buffers]


# Buffers and timeouts


@case
def buffer_defaults() -> object:
    return [unbound().getsockopt(SOL_SOCKET, option) for option in (SO_SNDBUF, SO_RCVBUF)]


@case
def buffer_sizes_double() -> object:
    sock = bound()
    sock.setsockopt(SOL_SOCKET, SO_SNDBUF, 10000)
    sock.setsockopt(SOL_SOCKET, SO_RCVBUF, 20000)
    return sock.getsockopt(SOL_SOCKET, SO_SNDBUF), sock.getsockopt(SOL_SOCKET, SO_RCVBUF)


@case
def buffer_minimums() -> object:
    sock = unbound()
    sock.setsockopt(SOL_SOCKET, SO_SNDBUF, 1)
    sock.setsockopt(SOL_SOCKET, SO_RCVBUF, 1)
    return sock.getsockopt(SOL_SOCKET, SO_SNDBUF), sock.getsockopt(SOL_SOCKET, SO_RCVBUF)


@case
def send_buffer_limits_a_datagram() -> object:
    sender, receiver = pair()
    sender.setsockopt(SOL_SOCKET, SO_SNDBUF, 8192)
    return attempt(sender.send, bytes(8193)), sender.send(bytes(8192)), len(receiver.recv(MIB))


@case
def largest_datagram() -> object:
    sender, receiver = pair()
    # SO_SNDBUFFORCE, which wmem_max does not cap. It needs root.
    sender.setsockopt(SOL_SOCKET, 32, 2 * MIB)
    data = bytes(range(256)) * 4096
    return attempt(sender.send, data + b"x"), sender.send(data), receiver.recv(2 * MIB) == data


@case
def send_buffer_full() -> object:
    sock = full()
    return [attempt(sock.sendto, data, MSG_DONTWAIT, (ABSENT, 4000)) for data in (b"x", b"")]


@case
def send_buffer_overshoots_once() -> object:
    sock = bound()
    sock.setsockopt(SOL_SOCKET, SO_SNDBUF, 8192)
    return [attempt(sock.sendto, bytes(5000), MSG_DONTWAIT, (ABSENT, 4000)) for _ in range(3)]


@case
def send_buffer_is_shared_by_destinations() -> object:
    return attempt(full().sendto, b"x", MSG_DONTWAIT, (LOCAL, 4000))


@case
def send_buffer_empties_without_a_reader() -> object:
    sender, _receiver = pair()
    sender.setsockopt(SOL_SOCKET, SO_SNDBUF, 4096)
    return [sender.send(bytes(4096)) for _ in range(4)]


@case
def send_timeout() -> object:
    sock = full()
    set_timeout(sock, socket.SO_SNDTIMEO)
    return timed(sock.sendto, b"x", (LOCAL, 4000))


@case
def receive_timeout() -> object:
    sock = bound()
    set_timeout(sock, socket.SO_RCVTIMEO)
    return timed(sock.recv, 9)


@case
def receive_timeout_when_unbound() -> object:
    sock = unbound()
    set_timeout(sock, socket.SO_RCVTIMEO)
    return timed(sock.recv, 9)


@case
def timeouts_read_back() -> object:
    sock = unbound()
    set_timeout(sock, socket.SO_RCVTIMEO)
    options = (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO)
    return [struct.unpack("ll", sock.getsockopt(SOL_SOCKET, option, 16)) for option in options]


# Congestion


@case
def congestion_refuses_and_loses_nothing() -> object:
    sender, receiver, accepted = congested()
    whole = drain(receiver, accepted) == accepted
    return whole, until(lambda: attempt(sender.send, b"x", MSG_DONTWAIT) == 1), receiver.recv(9)


@case
def congestion_spares_other_ports() -> object:
    (sender, _receiver, _), other = congested(), bound()
    return sender.sendto(b"x", MSG_DONTWAIT, other.getsockname()), other.recv(9)


@case
def congestion_holds_back_a_new_sender() -> object:
    _sender, receiver, _ = congested()
    return attempt(bound().sendto, b"x", MSG_DONTWAIT, receiver.getsockname())


@case
def congestion_blocks_until_read() -> object:
    sender, receiver, accepted = congested()
    later(lambda: drain(receiver, accepted))
    return timed(sender.send, b"x")


@case
def congestion_outlasts_the_send_timeout() -> object:
    sender, receiver, accepted = congested()
    set_timeout(sender, socket.SO_SNDTIMEO)
    threading.Timer(3 * PAUSE, drain, (receiver, accepted)).start()
    return timed(sender.send, b"x")


@case
def congestion_ends_with_the_receiver() -> object:
    sender, receiver, _ = congested()
    receiver.close()
    return until(lambda: attempt(sender.send, b"x", MSG_DONTWAIT) == 1)


@case
def congestion_leaves_pollout() -> object:
    sender, _receiver, _ = congested()
    return polled(sender, select.POLLOUT)


@case
def congestion_end_wakes_poll() -> object:
    sender, receiver, accepted = congested()
    polled(sender, select.POLLIN)
    later(lambda: drain(receiver, accepted))
    return polled(sender, select.POLLIN, PATIENCE), attempt(sender.recv, 9, MSG_DONTWAIT)


@case
def monitor_notifies() -> object:
    sender, receiver, accepted = congested(monitor=True)
    drain(receiver, accepted)
    readable = polled(sender, select.POLLIN, PATIENCE)
    data, [(level, kind, mask)], _, source = sender.recvmsg(9, 99, MSG_DONTWAIT)
    names_the_port = struct.unpack("Q", mask)[0] == 1 << receiver.getsockname()[1] % 64
    return readable, data, level, kind, names_the_port, source


@case
def monitor_notifies_once() -> object:
    sender, receiver, accepted = congested(monitor=True)
    later(lambda: drain(receiver, accepted))
    return len(sender.recvmsg(9, 99)[1]), attempt(sender.recvmsg, 9, 99, MSG_DONTWAIT)


@case
def monitor_off_forgets() -> object:
    sender, receiver, accepted = congested(monitor=True)
    drain(receiver, accepted)
    polled(sender, select.POLLIN, PATIENCE)
    sender.setsockopt(SOL_RDS, CONG_MONITOR, 0)
    return attempt(sender.recvmsg, 9, 99, MSG_DONTWAIT)


@case
def monitor_option() -> object:
    sock = unbound()
    short = attempt(sock.setsockopt, SOL_RDS, CONG_MONITOR, b"\1")
    return short, attempt(sock.getsockopt, SOL_RDS, CONG_MONITOR)


# Other options


@case
def cancel_frees_the_send_buffer() -> object:
    sock = full()
    cancel(sock)
    return attempt(sock.sendto, b"x", MSG_DONTWAIT, (ABSENT, 4000))


@case
def cancel_spares_other_ports() -> object:
    sock = full()
    cancel(sock, 4001)
    return attempt(sock.sendto, b"x", MSG_DONTWAIT, (ABSENT, 4000))


@case
def cancel_wakes_a_sender() -> object:
    sock = full()
    later(lambda: cancel(sock))
    return timed(sock.sendto, b"x", (LOCAL, 4000))


@case
def cancel_refused() -> object:
    return attempt(cancel, unbound()), attempt(bound().setsockopt, SOL_RDS, CANCEL_SENT_TO, b"1234")


@case
def recverr_option() -> object:
    sock = unbound()
    before = sock.getsockopt(SOL_RDS, RECVERR)
    sock.setsockopt(SOL_RDS, RECVERR, 7)
    short = attempt(sock.setsockopt, SOL_RDS, RECVERR, b"\1")
    return before, sock.getsockopt(SOL_RDS, RECVERR), short


@case
def transport_follows_bind() -> object:
    return unbound().getsockopt(SOL_RDS, TRANSPORT), bound().getsockopt(SOL_RDS, TRANSPORT)


@case
def transport_is_set_once() -> object:
    sock = unbound()
    results = [attempt(sock.setsockopt, SOL_RDS, TRANSPORT, TRANSPORT_TCP) for _ in range(2)]
    return results, attempt(bound().setsockopt, SOL_RDS, TRANSPORT, TRANSPORT_TCP)


@case
def transport_refused() -> object:
    return [attempt(unbound().setsockopt, SOL_RDS, TRANSPORT, value) for value in (3, -1, b"\2")]


@case
def latency_option() -> object:
    values = (bytes([1, 0, 0, 0]), bytes([4, 0, 0, 0]), b"\1")
    return [attempt(unbound().setsockopt, SOL_RDS, RXPATH_LATENCY, value) for value in values]


@case
def unknown_options() -> object:
    sock = bound()
    other_level = attempt(sock.setsockopt, socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    unknown = attempt(sock.setsockopt, SOL_RDS, 99, 1), attempt(sock.getsockopt, SOL_RDS, 99)
    return unknown, other_level


@case
def type_of_service() -> object:
    early, sock = attempt(fcntl.ioctl, unbound(), SET_TOS, b"\4"), bound()
    return early, attempt(fcntl.ioctl, sock, SET_TOS, b"\4"), fcntl.ioctl(sock, GET_TOS, b"\xff")


@case
def ioctl_queue_length() -> object:
    return attempt(fcntl.ioctl, holding(b"x"), 0x541B, bytes(4))


# RDMA, which TCP does not carry


@case
def rdma_get_mr() -> object:
    memory, cookie = ctypes.create_string_buffer(64), ctypes.c_uint64()
    args = struct.pack("4Q", ctypes.addressof(memory), 64, ctypes.addressof(cookie), 0)
    return (
        attempt(unbound().setsockopt, SOL_RDS, GET_MR, args),
        attempt(bound().setsockopt, SOL_RDS, GET_MR, args),
        attempt(bound().setsockopt, SOL_RDS, GET_MR, args[:8]),
        attempt(bound().setsockopt, SOL_RDS, GET_MR_FOR_DEST, bytes(128) + args),
    )


@case
def rdma_free_mr() -> object:
    return [attempt(bound().setsockopt, SOL_RDS, FREE_MR, struct.pack("2Q", n, 0)) for n in (0, 7)]


@case
def rdma_transfer() -> object:
    (sender, _receiver), memory = pair(), ctypes.create_string_buffer(64)
    vector = IoVec(ctypes.addressof(memory), 64)
    args = struct.pack("7Q", 7, 0, 64, ctypes.addressof(vector), 1, 1, 0)
    return attempt(sender.sendmsg, [b"x"], [(SOL_RDS, CMSG_RDMA_ARGS, args)])


@case
def rdma_map() -> object:
    (sender, _receiver), memory = pair(), ctypes.create_string_buffer(64)
    args = struct.pack("4Q", ctypes.addressof(memory), 64, 0, 0)
    return attempt(sender.sendmsg, [b"x"], [(SOL_RDS, CMSG_RDMA_MAP, args)])


@case
def rdma_foreign_cookie() -> object:
    sender, _receiver = pair()
    return attempt(sender.sendmsg, [b"x"], [(SOL_RDS, CMSG_RDMA_DEST, struct.pack("Q", 7))])


@case
def rdma_atomic() -> object:
    (sender, _receiver), result = pair(), ctypes.c_uint64()
    args = struct.pack("9Q", 7, ctypes.addressof(result), 0, 1, 0, 0, 0, 0, 0)
    return attempt(sender.sendmsg, [b"x"], [(SOL_RDS, CMSG_ATOMIC_FADD, args)])


# The RDS_INFO tables


@case
def info_record_sizes() -> object:
    tables = (COUNTERS, CONNECTIONS, SEND_MESSAGES, RETRANS_MESSAGES, RECV_MESSAGES, SOCKETS)
    return [info(unbound(), table)[0] for table in (*tables, TCP_SOCKETS)]


@case
def info_record_sizes_ipv6() -> object:
    return [info(unbound(), table)[0] for table in range(10011, 10017)]


@case
def info_unknown_tables() -> object:
    return [info(unbound(), table)[0] for table in (10002, 10009, 10010, 10018)]


@case
def info_probe() -> object:
    result, needed, _ = info(bound(), SOCKETS, 0)
    return result, needed > 0, needed % 28


@case
def info_counters() -> object:
    names = {name.split(b"\0")[0] for name, _ in records(unbound(), COUNTERS, "=32sQ")}
    return [name in names for name in (b"conn_reset", b"recv_delivered", b"send_queued")]


@case
def info_sockets() -> object:
    sock = bound()
    sock.setsockopt(SOL_SOCKET, SO_SNDBUF, 10000)
    sock.setsockopt(SOL_SOCKET, SO_RCVBUF, 20000)
    rows = records(sock, SOCKETS, "=I4s4s2s2sIQ")
    ours = [row for row in rows if row[3] == port_bytes(sock)]
    return [(row[0], socket.inet_ntoa(row[1]) == LOCAL, row[5]) for row in ours]


@case
def info_sockets_shows_the_peer() -> object:
    sender, receiver = pair()
    rows = records(sender, SOCKETS, "=I4s4s2s2sIQ")
    return [row[4] == port_bytes(receiver) for row in rows if row[3] == port_bytes(sender)]


@case
def info_connections() -> object:
    sock, ends = full(), (socket.inet_aton(LOCAL), socket.inet_aton(ABSENT))

    def connected() -> list[bool]:
        rows = records(sock, CONNECTIONS, "=QQ4s4s16sBB")
        return [bool(row[5] & 4) for row in rows if row[2:4] == ends]

    return until(connected), connected()


@case
def info_unsent_messages() -> object:
    sock = full()
    rows = records(sock, SEND_MESSAGES, "=QI4s4s2s2sBB")
    return [row[1] for row in rows if row[4] == port_bytes(sock)]


@case
def info_unread_messages() -> object:
    sock = holding(b"abc")
    rows = records(sock, RECV_MESSAGES, "=QI4s4s2s2sBB")
    return [row[1] for row in rows if row[4] == port_bytes(sock)]


# Readiness


@case
def poll_idle() -> object:
    return polled(quiet(), 0x147)


@case
def poll_unbound() -> object:
    return polled(unbound(), select.POLLOUT)


@case
def poll_readable_until_read() -> object:
    sock = quiet()
    send_to(sock)
    first = polled(sock, select.POLLIN | select.POLLRDNORM, PATIENCE)
    return first, polled(sock, 0x147), sock.recv(9), polled(sock, select.POLLIN)


@case
def poll_wakes() -> object:
    sock = quiet()
    later(lambda: send_to(sock, b""))
    return timed(polled, sock, select.POLLIN, PATIENCE)


@case
def poll_full_until_cancel() -> object:
    sock = full()
    before = polled(sock, select.POLLOUT, PAUSE)
    later(lambda: cancel(sock))
    return before, polled(sock, select.POLLOUT, PATIENCE)


@case
def poll_beside_a_pipe() -> object:
    sock, (reader, writer), poll = quiet(), os.pipe(), select.poll()
    poll.register(sock, select.POLLIN)
    poll.register(reader, select.POLLIN)
    later(lambda: os.write(writer, b"x"))
    return poll.poll(PATIENCE * 1000) == [(reader, select.POLLIN)]


@case
def select_sets() -> object:
    sock = quiet()
    idle = [len(each) for each in select.select([sock], [sock], [sock], 0)]
    later(lambda: send_to(sock))
    return idle, [len(each) for each in select.select([sock], [], [sock], PATIENCE)]


@case
def select_full() -> object:
    return timed(select.select, [], [full()], [], PAUSE)


@case
def epoll_level() -> object:
    sock, epoll = quiet(), select.epoll()
    epoll.register(sock, select.EPOLLIN)
    idle = epoll.poll(0)
    later(lambda: send_to(sock))
    ready = [epoll.poll(PATIENCE) == [(sock.fileno(), select.EPOLLIN)] for _ in range(2)]
    return idle, ready, sock.recv(9), epoll.poll(0)


@case
def epoll_edge() -> object:
    sock, epoll = quiet(), select.epoll()
    epoll.register(sock, select.EPOLLIN | select.EPOLLET)

    def round_trip() -> object:
        send_to(sock)
        bits = [bits for _, bits in epoll.poll(PATIENCE)]
        return bits, sock.recv(9), attempt(sock.recv, 9, MSG_DONTWAIT)

    return round_trip(), round_trip()


@case
def epoll_one_shot() -> object:
    sock, epoll = holding(b"x"), select.epoll()
    epoll.register(sock, select.EPOLLIN | select.EPOLLONESHOT)
    counts = [len(epoll.poll(PATIENCE)), len(epoll.poll(0))]
    epoll.modify(sock, select.EPOLLIN | select.EPOLLONESHOT)
    return counts, len(epoll.poll(PATIENCE))


@case
def epoll_writable() -> object:
    sock, epoll = full(), select.epoll()
    epoll.register(sock, select.EPOLLOUT)
    before = epoll.poll(PAUSE)
    cancel(sock)
    return before, [bits for _, bits in epoll.poll(PATIENCE)]


@case
def epoll_before_bind() -> object:
    sock, epoll = unbound(), select.epoll()
    sock.setsockopt(SOL_RDS, CONG_MONITOR, 1)
    epoll.register(sock, select.EPOLLIN)
    sock.bind((LOCAL, 0))
    send_to(sock)
    return [bits for _, bits in epoll.poll(PATIENCE)]


@case
def epoll_add_and_remove() -> object:
    sock, epoll = holding(b"x"), select.epoll()
    added = [attempt(epoll.register, sock, select.EPOLLIN) for _ in range(2)]
    return added, [attempt(epoll.unregister, sock) for _ in range(2)], epoll.poll(0)


@case
def epoll_forgets_a_closed_socket() -> object:
    sock, epoll = holding(b"x"), select.epoll()
    epoll.register(sock, select.EPOLLIN)
    sock.close()
    return epoll.poll(0)


# Copies of a descriptor


@case
def dup_shares_the_queue() -> object:
    sock = holding(b"1", b"2", b"3")
    return os.read(libc.dup(sock.fileno()), 9), sock.dup().recv(9), sock.recv(9)


@case
def dup_keeps_the_port() -> object:
    sock = bound()
    copy, name = sock.dup(), sock.getsockname()
    sock.close()
    held = attempt(unbound().bind, name)
    copy.close()
    return held, attempt(unbound().bind, name)


@case
def dup_before_bind() -> object:
    sock = unbound()
    copy = sock.dup()
    sock.bind((LOCAL, 0))
    send_to(copy)
    return copy.getsockname() == sock.getsockname(), copy.recv(9)


@case
def dup_shares_nonblocking() -> object:
    sock = bound()
    copy = sock.dup()
    os.set_blocking(sock.fileno(), False)
    return attempt(copy.recv, 9)


@case
def dup2_closes_its_target() -> object:
    sock, (reader, writer) = bound(), os.pipe()
    name = sock.getsockname()
    os.dup2(reader, sock.fileno())
    os.write(writer, b"pipe")
    return os.read(sock.fileno(), 9), attempt(unbound().bind, name)


@case
def fork_child_sends() -> object:
    sender, receiver = pair()
    sender.send(b"1")
    child = in_child(lambda: sender.send(b"2"))()
    sender.send(b"3")
    return child, [receiver.recv(9) for _ in range(3)]


@case
def fork_shares_the_queue() -> object:
    sock = holding(b"1", b"2", b"3")
    return sock.recv(9), in_child(lambda: sock.recv(9))(), sock.recv(9)


@case
def fork_child_close_keeps_the_port() -> object:
    sock = bound()
    in_child(sock.close)()
    send_to(sock)
    return attempt(unbound().bind, sock.getsockname()), sock.recv(9)


@case
def fork_child_outlives_the_parents_copy() -> object:
    sender, receiver = pair()
    child = in_child(lambda: receiver.recv(9))
    receiver.close()
    sender.send(b"x")
    return child()


@case
def fork_both_send_at_once() -> object:
    sender, receiver = pair()
    child = in_child(lambda: sum(sender.send(b"c") for _ in range(300)))
    sent = sum(sender.send(b"p") for _ in range(300))
    received = [receiver.recv(9) for _ in range(600)]
    return child(), sent, received.count(b"c"), received.count(b"p")


@case
def fork_before_bind() -> object:
    sock = unbound()
    child = in_child(lambda: sock.bind((LOCAL, 0)))()
    return child, sock.getsockname()[0] == LOCAL


@case
def exec_keeps_the_socket() -> object:
    sock = holding(b"x")
    sock.set_inheritable(True)
    sock.setblocking(False)
    pid = os.fork()
    if pid == 0:
        os.execv("/bin/sh", ["sh", "-c", f"exec head -c 1 <&{sock.fileno()} >/dev/null 2>&1"])
    return os.waitpid(pid, 0)[1], attempt(sock.recv, 9, MSG_DONTWAIT)


@case
def exit_frees_the_port() -> object:
    in_child(lambda: KEPT.append(bound(4002)))()
    return until(lambda: attempt(unbound().bind, (LOCAL, 4002)) == "ok")


# Threads and signals


@case
def thread_sends_while_another_receives() -> object:
    sock = bound()
    later(lambda: sock.sendto(b"x", sock.getsockname()))
    return sock.recv(9)


@case
def threads_share_the_work() -> object:
    sender, receiver = pair()
    received: list[bytes] = []

    def work(first: int) -> None:
        for number in range(first, first + 100):
            sender.send(b"%d" % number)
            received.append(receiver.recv(9))

    threads = [threading.Thread(target=work, args=(first,)) for first in range(0, 400, 100)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sorted(map(int, received)) == list(range(400))


@case
def signal_interrupts_recv() -> object:
    sock = bound()
    interrupt_soon()
    return c("recv", sock.fileno(), None, size(0), 0)


@case
def signal_restarts_recv() -> object:
    sock = bound()
    threading.Timer(2 * PAUSE, send_to, (sock, b"abc")).start()
    interrupt_soon(restart=True)
    return c("recv", sock.fileno(), None, size(0), MSG_TRUNC)


@case
def signal_interrupts_send() -> object:
    sock = full()
    interrupt_soon()
    return c("sendto", sock.fileno(), b"x", size(1), 0, sockaddr(LOCAL, 4000), 16)


@case
def signal_interrupts_congested_send() -> object:
    sender, _receiver, _ = congested()
    interrupt_soon()
    return c("send", sender.fileno(), b"x", size(1), 0)


@case
def signal_interrupts_poll_despite_restart() -> object:
    sock = quiet()
    entry = ctypes.create_string_buffer(struct.pack("ihh", sock.fileno(), select.POLLIN, 0))
    interrupt_soon(restart=True)
    return c("poll", entry, size(1), -1)


def run(function: Case) -> str:
    """Runs a case in a process group of its own, so that a hang or a crash spoils no other."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        os.setpgid(0, 0)
        try:
            os.write(writer, str(attempt(function)).encode())
        except Exception as error:
            os.write(writer, f"FAILED with {error!r}".encode())
        finally:
            os._exit(0)
    os.close(writer)
    answered = select.select([reader], [], [], CASE_SECONDS)[0]
    result = os.read(reader, 4096).decode() if answered else "FAILED to end"
    attempt(os.killpg, pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    os.close(reader)
    return result or "FAILED by crashing"


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    LOCAL, ABSENT, *chosen = sys.argv[1:]
    for name in chosen or CASES:
        print(f"{name}: {run(CASES[name])}", flush=True)
