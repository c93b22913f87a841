"""An application on the kernel's AF_RDS, for the tests to run in a guest.

It tells its progress on standard output, as lines of a word and a number, and exits 1 at the
first wrong datagram. Payloads are cut from a file that the other end has too. The other end
steers it by creating files, since a guest's commands have no standard input.
"""

import argparse
import ctypes
import errno
import itertools
import os
import signal
import socket
import struct
import sys
import time
from collections.abc import Iterator

MAX_DATAGRAM_BYTES = 1 << 20
PING_PORT = 0
SEQUENCE_BYTES = 8
# Unlike SO_SNDBUF and SO_RCVBUF, these may pass the system's limits.
SO_SNDBUFFORCE, SO_RCVBUFFORCE = 32, 33
POLL_SECONDS = 0.02

Address = tuple[str, int]

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def to_sockaddr(address: Address) -> bytes:
    host, port = address
    family, layout = (socket.AF_INET6, "!H4x16s4x") if ":" in host else (socket.AF_INET, "!H4s8x")
    return struct.pack("=H", family) + struct.pack(layout, port, socket.inet_pton(family, host))


def from_sockaddr(name: bytes) -> Address:
    (family,) = struct.unpack_from("=H", name)
    port, host = struct.unpack_from("!H4x16s" if family == socket.AF_INET6 else "!H4s", name, 2)
    return socket.inet_ntop(family, host), port


class RdsSocket:
    """Calls libc, because Python's own methods take every AF_RDS address for IPv4."""

    def __init__(self, local: Address, receive_buffer_bytes: int) -> None:
        self.socket = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
        self.socket.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, MAX_DATAGRAM_BYTES)
        self.socket.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, receive_buffer_bytes)
        self.buffer = ctypes.create_string_buffer(MAX_DATAGRAM_BYTES + 1)
        name = to_sockaddr(local)
        checked(libc.bind(self.socket.fileno(), name, len(name)))

    def send(self, payload: bytes, to: Address, flags: int = 0) -> None:
        name, size = to_sockaddr(to), ctypes.c_size_t(len(payload))
        checked(libc.sendto(self.socket.fileno(), payload, size, flags, name, len(name)))

    def receive(self, sender: Address) -> bytes:
        """The next datagram, which must come from `sender`."""
        name, room = ctypes.create_string_buffer(28), ctypes.c_size_t(len(self.buffer))
        name_size = ctypes.byref(ctypes.c_uint32(len(name)))
        size = checked(libc.recvfrom(self.socket.fileno(), self.buffer, room, 0, name, name_size))
        if (source := from_sockaddr(name.raw)) != sender:
            sys.exit(f"a datagram came from {source}, not from {sender}")
        return ctypes.string_at(self.buffer, size)


def tell(word: str, number: int) -> None:
    os.write(sys.stdout.fileno(), f"{word} {number}\n".encode())


def ticks() -> Iterator[bool]:
    """True now and then: output and file look-ups are too slow to do for each datagram."""
    due = 0.0
    while True:
        now = time.monotonic()
        is_due = now >= due
        if is_due:
            due = now + POLL_SECONDS
        yield is_due


def stream_datagram(bodies: bytes, sequence: int, size: int) -> bytes:
    """As `Sizes::write` makes it in the Rust harness."""
    start = sequence % (len(bodies) - MAX_DATAGRAM_BYTES)
    body = bodies[start + SEQUENCE_BYTES : start + size]
    return sequence.to_bytes(SEQUENCE_BYTES, "little") + body


def ping(rds: RdsSocket, host: str, count: int) -> None:
    for _ in range(count):
        rds.send(b"", (host, PING_PORT))
        if rds.receive((host, PING_PORT)):
            sys.exit("the answer to a ping is not empty")
    tell("done", count)


def exchange(rds: RdsSocket, remote: Address, bodies: bytes, sizes: list[int], first: bool) -> None:
    """Sends the file's last bytes in each size, and expects its first bytes in each."""

    def send_all() -> None:
        for size in sizes:
            rds.send(bodies[len(bodies) - size :], remote)

    def receive_all() -> None:
        for size in sizes:
            if (datagram := rds.receive(remote)) != bodies[:size]:
                sys.exit(f"the datagram of {size} bytes is wrong, and has {len(datagram)}")

    for step in (send_all, receive_all) if first else (receive_all, send_all):
        step()
    tell("done", len(sizes))


def send_stream(rds: RdsSocket, remote: Address, bodies: bytes, args: argparse.Namespace) -> None:
    flags = socket.MSG_DONTWAIT if args.nonblocking else 0
    sent = refusals = 0
    for is_due in ticks():
        if is_due:
            tell("sent", sent)
            if os.path.exists(args.until):
                break
        try:
            rds.send(stream_datagram(bodies, sent, args.size), remote, flags)
            sent += 1
        except BlockingIOError:
            time.sleep(POLL_SECONDS)
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            refusals += 1
            tell("enobufs", refusals)
            time.sleep(POLL_SECONDS)
        time.sleep(args.pause)
    rds.send(b"", remote)
    tell("done", sent)


def receive_stream(rds: RdsSocket, remote: Address, bodies: bytes, size: int, after: str) -> None:
    while not os.path.exists(after):
        time.sleep(POLL_SECONDS)
    for sequence, is_due in zip(itertools.count(), ticks()):
        if not (datagram := rds.receive(remote)):
            tell("done", sequence)
            return
        if datagram != stream_datagram(bodies, sequence, size):
            found = int.from_bytes(datagram[:SEQUENCE_BYTES], "little")
            sys.exit(f"datagram {sequence} is wrong: {len(datagram)} bytes, numbered {found}")
        if is_due:
            tell("received", sequence + 1)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--local", nargs=2, metavar=("IP", "PORT"), required=True)
    parser.add_argument("--remote", nargs=2, metavar=("IP", "PORT"), required=True)
    parser.add_argument("--bodies", metavar="FILE", required=True, help="over 1 MiB of noise")
    parser.add_argument("--receive-buffer", type=int, default=8 << 20, metavar="BYTES")
    actions = parser.add_subparsers(dest="action", required=True)

    action = actions.add_parser("ping", help="ping the remote host")
    action.add_argument("count", type=int)

    action = actions.add_parser("exchange", help="receive a datagram of each size, and send one")
    action.add_argument("sizes", type=int, nargs="+")
    action.add_argument("--first", action="store_true", help="send before receiving")

    action = actions.add_parser("send", help="send numbered datagrams, then an empty one")
    action.add_argument("size", type=int)
    action.add_argument("--until", metavar="FILE", required=True, help="stop once this exists")
    action.add_argument("--pause", type=float, default=0, metavar="SECONDS")
    action.add_argument("--nonblocking", action="store_true", help="and count each ENOBUFS")

    action = actions.add_parser("receive", help="check numbered datagrams, up to an empty one")
    action.add_argument("size", type=int)
    action.add_argument("--after", metavar="FILE", required=True, help="read once this exists")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    local, remote = ((host, int(port)) for host, port in (args.local, args.remote))
    with open(args.bodies, "rb") as file:
        bodies = file.read()
    rds = RdsSocket(local, args.receive_buffer)
    tell("bound", local[1])
    if args.action == "ping":
        ping(rds, remote[0], args.count)
    elif args.action == "exchange":
        exchange(rds, remote, bodies, args.sizes, args.first)
    elif args.action == "send":
        send_stream(rds, remote, bodies, args)
    else:
        receive_stream(rds, remote, bodies, args.size, args.after)
    # Closing would cancel what is not acknowledged yet, and the kernel has no flush.
    signal.pause()


if __name__ == "__main__":
    main()
