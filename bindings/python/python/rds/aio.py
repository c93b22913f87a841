"""The socket for asyncio::

    async with await rds.aio.bind(4000) as sock:
        data, address = await sock.recvfrom()

Its calls are those of `rds.Socket`. Each is safe to cancel: a cancelled send has sent nothing, and
a cancelled receive or flush has taken nothing. So use asyncio's own timeouts.
"""

import asyncio
import errno
from collections.abc import Callable
from os import PathLike
from typing import Any, TypeVar

from ._common import CommonSocket
from ._errors import NeedsLookup
from ._native import MAX_DATAGRAM, Call, Core
from ._values import Address, Data, Datagram, DatagramId, Destination, Event

__all__ = ["Socket", "bind"]

_T = TypeVar("_T")

# A socket that never has to wait lets other tasks run after this many calls.
_CALLS_PER_TURN = 128
_INPUT, _PROGRESS = True, False
# How the search for a service or a group can fail.
_REFUSALS = (errno.ENOENT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENOBUFS)


async def bind(port: int = 0, *, path: str | PathLike[str] | None = None) -> "Socket":
    """Binds a port, as `rds.Socket` does."""
    return Socket(await asyncio.to_thread(Core, port, path, False))


class Socket(CommonSocket):
    """Made by `bind`. Any number of that event loop's tasks may share it. It must be closed."""

    __slots__ = ("_bell", "_calls_left", "_closing", "_loop", "_waiters")

    def __init__(self, core: Core) -> None:
        if not isinstance(core, Core):
            raise TypeError("make the socket with `await rds.aio.bind(port)`")
        self._core = core
        self._loop = asyncio.get_running_loop()
        self._waiters: dict[asyncio.Future[None], None] = {}
        self._calls_left = _CALLS_PER_TURN
        self._closing: asyncio.Future[None] | None = None
        self._bell = core.bell()
        self._loop.add_reader(self._bell, self._answer_bell)

    async def __aenter__(self) -> "Socket":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Frees the port, even if cancelled. Calls that are waiting raise OSError."""
        if self._closing is None:
            self._loop.remove_reader(self._bell)
            # The socket's own loop may have ended.
            self._closing = asyncio.get_running_loop().run_in_executor(None, self._core.close)
            self._wake_all()
        await asyncio.shield(self._closing)

    async def resolve(self, destination: Destination) -> Address:
        return await self._retry_at(self._core.resolve, destination)

    async def connect(self, destination: Destination) -> None:
        await self._retry_at(lambda to, _: self._core.connect(to), destination)

    async def getpeername(self) -> Address:
        return await self._retry(_PROGRESS, self._core.peer_addr)

    async def send(self, data: Data) -> int:
        return await self._retry(_PROGRESS, self._core.send, data)

    async def sendto(self, data: Data, destination: Destination) -> int:
        return await self._retry_at(self._core.send_to, destination, data)

    async def send_with(
        self,
        data: Data,
        destination: Destination,
        *,
        time_to_live: float | None = None,
        pinned_to: int | None = None,
    ) -> DatagramId:
        send = self._core.send_with
        return DatagramId(*await self._retry_at(send, destination, data, time_to_live, pinned_to))

    async def recvfrom(self, bufsize: int = MAX_DATAGRAM) -> tuple[bytes, Address]:
        return await self._retry(_INPUT, self._core.recv_from, bufsize, False)

    async def recv(self, bufsize: int = MAX_DATAGRAM) -> bytes:
        return (await self._retry(_INPUT, self._core.recv_from, bufsize, False))[0]

    async def receive(self) -> Datagram | Event:
        received = await self._retry(_INPUT, self._core.receive)
        return received if isinstance(received, Event) else Datagram(*received)

    async def flush(self, destination: Destination | None = None) -> None:
        only = None if destination is None else await self.resolve(destination)
        await self._finish(self._core.begin_flush(only))

    async def cancel_sent_to(self, destination: Destination) -> None:
        await self._finish(self._core.begin_cancel(await self.resolve(destination)))

    async def register_service(self, name: str) -> None:
        """Like the other calls about names, it may take effect even if cancelled."""
        await self._finish(self._core.begin_service(name, True))

    async def unregister_service(self, name: str) -> None:
        await self._finish(self._core.begin_service(name, False))

    async def join_group(self, name: str) -> None:
        await self._finish(self._core.begin_membership(name, True))

    async def leave_group(self, name: str) -> None:
        await self._finish(self._core.begin_membership(name, False))

    async def watch_peer(self, host: str, wanted: bool = True) -> None:
        await self._retry_at(self._core.watch_peer, (host, 0), wanted)

    async def watch_all_peers(self, wanted: bool = True) -> None:
        await self._retry(_PROGRESS, self._core.watch_all_peers, wanted)

    async def watch_socket(self, address: Destination, socket_id: int, wanted: bool = True) -> None:
        await self._retry_at(self._core.watch_socket, address, socket_id, wanted)

    async def watch_cluster(self, wanted: bool = True) -> None:
        await self._finish(self._core.begin_watch_cluster(wanted))

    async def _finish(self, call: Call) -> None:
        await self._retry(_PROGRESS, self._core.finish, call)

    async def _retry_at(self, call: Callable[..., _T], to: Destination, *arguments: Any) -> _T:
        try:
            return await self._retry(_PROGRESS, call, to, *arguments)
        except NeedsLookup:
            pass
        to = await asyncio.to_thread(self._core.look_up, to)
        return await self._retry(_PROGRESS, call, to, *arguments)

    async def _retry(self, for_input: bool, call: Callable[..., _T], *arguments: Any) -> _T:
        """Nothing is awaited after the try that succeeds, which makes it safe to cancel."""
        self._calls_left -= 1
        if self._calls_left <= 0:
            self._calls_left = _CALLS_PER_TURN
            await asyncio.sleep(0)
        armed, first = False, True
        while self._closing is None:
            try:
                return call(*arguments, 0.0)
            except BlockingIOError:
                pass
            except OSError as error:
                # So soon, this answers a call that was cancelled, perhaps long ago.
                if not (first and error.errno in _REFUSALS):
                    raise
            # The bell rings only for what happens after it is armed, so a try comes between.
            if armed:
                await self._next_ring()
            else:
                self._core.arm_bell(for_input)
            armed, first = not armed, False
        raise OSError(errno.EBADF, "the socket is closed")

    async def _next_ring(self) -> None:
        waiter = self._loop.create_future()
        self._waiters[waiter] = None
        try:
            await waiter
        finally:
            del self._waiters[waiter]

    def _answer_bell(self) -> None:
        self._core.answer_bell()
        self._wake_all()

    def _wake_all(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
