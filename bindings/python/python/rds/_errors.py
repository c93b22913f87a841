"""The failures that say more than a plain OSError."""

from ._values import Address, Report


class NoDaemon(ConnectionError):
    """No `rdsd` answers on this host."""


class UnknownName(FileNotFoundError):
    """No socket has the service's name, or the group has no members."""


class Congested(BlockingIOError):
    """One destination has a send buffer's worth on the way. Others may have room."""

    destination: Address


class BufferTooSmall(OSError):
    """The next datagram does not fit. It stays queued."""

    needed: int


class Undelivered(OSError):
    """A flush found datagrams that were not delivered."""

    reports: list[Report]


class Refused(Undelivered, ConnectionRefusedError):
    """All the datagrams that were not delivered were turned away."""


class NeedsLookup(Exception):
    """Tells the asyncio socket that a destination has a host's name. Users never see it."""
