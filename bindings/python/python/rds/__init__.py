"""Reliable Datagram Sockets.

A datagram of up to 1 MiB is delivered once and in order, or reported to its sender::

    with rds.Socket() as sock:
        sock.sendto(b"lock page 17", ("192.0.2.2", 4000))
        sock.flush()
        data, address = sock.recvfrom()

`rds.aio.Socket` is the same socket for asyncio.
"""

from ._errors import BufferTooSmall, Congested, NoDaemon, Refused, Undelivered, UnknownName
from ._native import MAX_DATAGRAM, VERSION
from ._socket import Socket
from ._values import Address, Datagram, DatagramId, Destination, Event, EventKind, Fate, Report

__version__ = VERSION
__all__ = [
    "MAX_DATAGRAM",
    "Address",
    "BufferTooSmall",
    "Congested",
    "Datagram",
    "DatagramId",
    "Destination",
    "Event",
    "EventKind",
    "Fate",
    "NoDaemon",
    "Refused",
    "Report",
    "Socket",
    "Undelivered",
    "UnknownName",
]
