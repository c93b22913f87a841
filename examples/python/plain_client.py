"""Sends one datagram and prints the answer, with plain frames (docs/plain-frames.md).

usage: plain_client.py ADDRESS PORT TEXT
"""

import ipaddress
import os
import socket
import struct
import sys

BIND, SEND = 1, 2
DATAGRAM, REPORT, ERROR, CLOSED = 66, 68, 69, 70
TEXT_AT = {REPORT: 52, ERROR: 1, CLOSED: 9}

daemon = socket.socket(socket.AF_UNIX)
daemon.connect(os.environ.get("RDS_SOCKET") or "/run/rds/rds.sock")
frames = daemon.makefile("rb")


def frame(kind: int, fields: bytes) -> bytes:
    return struct.pack("!cBIIB", b"P", 1, 1 + len(fields), 0, kind) + fields


def read(length: int) -> bytes:
    data = frames.read(length)
    if len(data) < length:
        sys.exit("the daemon has gone: the datagram may or may not arrive")
    return data


host, port, text = sys.argv[1:]
ip = ipaddress.IPv6Address(host if ":" in host else "::ffff:" + host)
# The destination, then no flags, no time to live and no pin.
fields = struct.pack("!16sHHIQ", ip.packed, int(port), 0, 0, 0)
daemon.sendall(frame(BIND, bytes(2)) + frame(SEND, fields + text.encode()))

while True:
    _, _, length, _, kind = struct.unpack("!cBIIB", read(11))
    body = read(length - 1)
    if kind == DATAGRAM:
        print(body[42:].decode(errors="replace"))
        break
    if kind in TEXT_AT:
        sys.exit(body[TEXT_AT[kind] :].decode())
