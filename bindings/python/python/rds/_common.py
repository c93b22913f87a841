"""The calls that never wait, which the blocking and the asyncio socket share."""

from ._native import Core
from ._values import Address, Event, Report


class CommonSocket:
    __slots__ = ("__weakref__", "_core")
    _core: Core

    def __repr__(self) -> str:
        try:
            return f"<rds socket at {self.getsockname()}>"
        except OSError:
            return "<rds socket, closed>"

    def getsockname(self) -> Address:
        """The node's address and this socket's port."""
        return self._core.local_addr()

    def take_event(self) -> Event | None:
        """Takes the next event, unless an unread datagram comes before it."""
        return self._core.take_event()

    def take_report(self) -> Report | None:
        """Takes a report on datagrams that were not delivered, if there is one."""
        return self._core.take_report()

    @property
    def socket_id(self) -> int:
        """The id of this bind, which receivers see."""
        return self._core.id()

    @property
    def time_to_live(self) -> float | None:
        """Seconds that each later datagram has to be delivered. None, the default, is for ever."""
        return self._core.time_to_live

    @time_to_live.setter
    def time_to_live(self, seconds: float | None) -> None:
        self._core.time_to_live = seconds

    @property
    def linger(self) -> float:
        """Seconds that undelivered datagrams outlive the socket: 60 by default, at most a day."""
        return self._core.linger

    @linger.setter
    def linger(self, seconds: float) -> None:
        self._core.linger = seconds

    @property
    def send_buffer_size(self) -> int:
        """Bytes on their way to each destination: 4 MiB by default, from 4 KiB to 64 MiB."""
        return self._core.send_buffer_size

    @send_buffer_size.setter
    def send_buffer_size(self, size: int) -> None:
        self._core.send_buffer_size = size

    @property
    def recv_buffer_size(self) -> int:
        """Unread bytes that hold senders back: 4 MiB by default, from 4 KiB to 64 MiB."""
        return self._core.recv_buffer_size

    @recv_buffer_size.setter
    def recv_buffer_size(self, size: int) -> None:
        self._core.recv_buffer_size = size
