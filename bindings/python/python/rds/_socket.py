"""The blocking socket."""

import errno
import math
import socket
from os import PathLike

from ._common import CommonSocket
from ._native import MAX_DATAGRAM, Call, Core
from ._values import Address, Data, Datagram, DatagramId, Destination, Event

_PEEK, _DONTWAIT = int(socket.MSG_PEEK), int(socket.MSG_DONTWAIT)


class Socket(CommonSocket):
    """A reliable datagram socket. Threads may share it.

    Port 0 picks a free one. The daemon is the one at `path`, else at $RDS_SOCKET, else this
    user's own, else the system's.
    """

    __slots__ = ("_timeout",)

    def __init__(self, port: int = 0, *, path: str | PathLike[str] | None = None) -> None:
        self._core = Core(port, path, True)
        self._timeout = socket.getdefaulttimeout()

    def __enter__(self) -> "Socket":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the port. What was sent is still delivered, within the linger time."""
        self._core.close()

    def settimeout(self, seconds: float | None) -> None:
        """Limits every wait. None is for ever, and 0 makes sends and receives non-blocking."""
        if seconds is not None and not 0 <= seconds < math.inf:
            raise ValueError(f"{seconds} is not a time in seconds")
        self._timeout = None if seconds is None else float(seconds)

    def gettimeout(self) -> float | None:
        return self._timeout

    def setblocking(self, blocking: bool) -> None:
        self._timeout = None if blocking else 0.0

    def getblocking(self) -> bool:
        return self._timeout != 0

    def fileno(self) -> int:
        """Readable while `receive`, `take_report` or `take_room` has something; never writable."""
        return self._core.fileno()

    def take_room(self) -> Address | None:
        """Takes a destination where a send would have blocked, and may now succeed.

        The socket's own address stands for a service or a group.
        """
        return self._core.take_room()

    def resolve(self, destination: Destination) -> Address:
        """The address that a destination leads to now."""
        return self._core.resolve(destination, self._patience)

    def connect(self, destination: Destination) -> None:
        """Sets where `send` sends. Datagrams from other addresses still arrive."""
        self._core.connect(destination)

    def getpeername(self) -> Address:
        return self._core.peer_addr(self._patience)

    def send(self, data: Data) -> int:
        """Like `sendto`, to the destination of `connect`."""
        return self._core.send(data, self._timeout)

    def sendto(self, data: Data, destination: Destination) -> int:
        """Accepts a datagram, which is then delivered once and in order, or reported.

        It waits only while that destination has a send buffer's worth on the way, or is looked up.
        """
        return self._core.send_to(destination, data, self._timeout)

    def send_with(
        self,
        data: Data,
        destination: Destination,
        *,
        time_to_live: float | None = None,
        pinned_to: int | None = None,
    ) -> DatagramId:
        """Like `sendto`, with a deadline in seconds, or only for the socket that has an id."""
        sent = self._core.send_with(destination, data, time_to_live, pinned_to, self._timeout)
        return DatagramId(*sent)

    def recvfrom(self, bufsize: int = MAX_DATAGRAM, flags: int = 0) -> tuple[bytes, Address]:
        """Waits for a datagram. One over `bufsize` stays queued, and raises `BufferTooSmall`.

        The flags are MSG_PEEK and MSG_DONTWAIT. Events that come first are kept for `take_event`.
        """
        if not flags:
            return self._core.recv_from(bufsize, False, self._timeout)
        if int(flags) & ~(_PEEK | _DONTWAIT):
            raise OSError(errno.EOPNOTSUPP, "the only flags are MSG_PEEK and MSG_DONTWAIT")
        timeout = 0 if flags & _DONTWAIT else self._timeout
        return self._core.recv_from(bufsize, bool(flags & _PEEK), timeout)

    def recv(self, bufsize: int = MAX_DATAGRAM, flags: int = 0) -> bytes:
        """Like `recvfrom`, without the sender."""
        return self.recvfrom(bufsize, flags)[0]

    def recvfrom_into(
        self, buffer: bytearray | memoryview, nbytes: int = 0, flags: int = 0
    ) -> tuple[int, Address]:
        """Like `recvfrom`, into a buffer, or its first `nbytes`."""
        with memoryview(buffer).cast("B") as view:
            if view.readonly:
                raise TypeError("the buffer is read-only")
            if not 0 <= nbytes <= len(view):
                raise ValueError(f"{nbytes} bytes do not fit a buffer of {len(view)}")
            data, address = self.recvfrom(nbytes or len(view), flags)
            view[: len(data)] = data
        return len(data), address

    def recv_into(self, buffer: bytearray | memoryview, nbytes: int = 0, flags: int = 0) -> int:
        """Like `recvfrom_into`, without the sender."""
        return self.recvfrom_into(buffer, nbytes, flags)[0]

    def receive(self) -> Datagram | Event:
        """Waits for a datagram or an event, whichever comes next."""
        received = self._core.receive(self._timeout)
        return received if isinstance(received, Event) else Datagram(*received)

    def flush(
        self, destination: Destination | None = None, *, timeout: float | None = None
    ) -> None:
        """Waits until all that was sent, or all for one destination, is delivered or reported.

        It takes the unread reports, and raises `Undelivered` if there are any. `timeout` replaces
        the socket's own; running out of time cancels nothing.
        """
        only = None if destination is None else self.resolve(destination)
        patience = self._patience if timeout is None else timeout
        self._core.finish(self._core.begin_flush(only), patience)

    def cancel_sent_to(self, destination: Destination) -> None:
        """Cancels every datagram to a destination that has no fate yet. Each is reported."""
        self._finish(self._core.begin_cancel(self.resolve(destination)))

    def register_service(self, name: str) -> None:
        """Gives this socket a name, which others send to as "service/NAME"."""
        self._finish(self._core.begin_service(name, True))

    def unregister_service(self, name: str) -> None:
        self._finish(self._core.begin_service(name, False))

    def join_group(self, name: str) -> None:
        """Makes this socket get what is sent to "group/NAME"."""
        self._finish(self._core.begin_membership(name, True))

    def leave_group(self, name: str) -> None:
        self._finish(self._core.begin_membership(name, False))

    def watch_peer(self, host: str, wanted: bool = True) -> None:
        """Asks for an event when a host comes up, goes down or restarts; or ends that."""
        self._core.watch_peer((host, 0), wanted, self._patience)

    def watch_all_peers(self, wanted: bool = True) -> None:
        """Like `watch_peer` for every host, but it probes none."""
        self._core.watch_all_peers(wanted, self._patience)

    def watch_socket(self, address: Destination, socket_id: int, wanted: bool = True) -> None:
        """Asks for an event when a socket is gone, or at once if it is gone already."""
        self._core.watch_socket(address, socket_id, wanted, self._patience)

    def watch_cluster(self, wanted: bool = True) -> None:
        """Asks for an event when a node comes or goes, and when a group does."""
        self._finish(self._core.begin_watch_cluster(wanted))

    @property
    def _patience(self) -> float | None:
        """Only sends and receives are ever non-blocking: no descriptor tells of the rest."""
        return self._timeout or None

    def _finish(self, call: Call) -> None:
        self._core.finish(call, self._patience)
