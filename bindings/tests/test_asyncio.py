"""The asyncio socket, from the installed wheel."""

import asyncio
import errno
import functools
import time

import rds.aio
from support import PATIENCE, WithDaemon

BLOCK = bytes(65536)


def with_two_sockets(test):
    @functools.wraps(test)
    def run(self):
        async def main():
            async with await rds.aio.bind() as a, await rds.aio.bind() as b:
                await asyncio.wait_for(test(self, a, b), PATIENCE)

        asyncio.run(main())

    return run


async def congest(a, b):
    """Sends until that stays blocked, cancels the last send, and returns how many were accepted."""
    a.send_buffer_size = 4096
    for sent in range(2000):
        try:
            await asyncio.wait_for(a.sendto(BLOCK, b.getsockname()), 0.25)
        except asyncio.TimeoutError:
            return sent
    raise AssertionError("no send had to wait")


class Asyncio(WithDaemon):
    @with_two_sockets
    async def test_names_reports_and_events(self, a, b):
        await asyncio.gather(b.register_service("db"), b.join_group("all"))
        await a.connect("service/db")
        self.assertEqual(await a.getpeername(), b.getsockname())
        await a.send(b"one")
        self.assertEqual(await b.recvfrom(), (b"one", a.getsockname()))
        await a.sendto(b"two", "group/all")
        self.assertEqual((await b.receive()).data, b"two")
        await b.leave_group("all")
        with self.assertRaises(rds.UnknownName):
            await a.sendto(b"", "service/absent")

        address = b.getsockname()
        await a.watch_socket(address, b.socket_id)
        await b.close()
        while (await a.receive()).kind != rds.EventKind.SOCKET_CLOSED:
            pass
        sent = await a.send_with(b"late", address)
        with self.assertRaises(rds.Refused) as caught:
            await a.flush()
        self.assertIn(sent, caught.exception.reports[0])

    @with_two_sockets
    async def test_a_host_name_is_looked_up(self, a, b):
        self.assertEqual(await a.resolve(("localhost", 7)), ("127.0.0.1", 7))

    @with_two_sockets
    async def test_a_cancelled_receive_takes_nothing(self, a, b):
        received = []
        for number in range(200):
            receiving = asyncio.create_task(b.recv())
            await asyncio.sleep(0)
            await a.sendto(bytes([number]), b.getsockname())
            await a.flush()
            for _ in range(number % 4):
                await asyncio.sleep(0)
            receiving.cancel()
            try:
                received.append(await receiving)
            except asyncio.CancelledError:
                received.append(await b.recv())
        self.assertEqual(received, [bytes([number]) for number in range(200)])

    @with_two_sockets
    async def test_a_cancelled_send_sends_nothing(self, a, b):
        sent = await congest(a, b)
        last = asyncio.create_task(a.sendto(b"last", b.getsockname()))
        self.assertEqual([await b.recv() for _ in range(sent + 1)], [BLOCK] * sent + [b"last"])
        await last

    @with_two_sockets
    async def test_a_cancelled_send_leaves_no_answer_for_the_next(self, a, b):
        with self.daemon_stopped(), self.assertRaises(asyncio.TimeoutError):
            await asyncio.wait_for(a.sendto(b"early", "service/db"), 0.01)
        # Once this is answered, so is the question before it.
        with self.assertRaises(rds.UnknownName):
            await a.resolve("service/other")
        await b.register_service("db")
        await a.sendto(b"late", "service/db")
        self.assertEqual(await b.recv(), b"late")

    def test_a_socket_can_be_closed_after_its_loop(self):
        sock = asyncio.run(rds.aio.bind(4000))
        asyncio.run(sock.close())
        rds.Socket(4000).close()

    @with_two_sockets
    async def test_waiting_beside_unread_datagrams_costs_no_cpu(self, a, b):
        await b.sendto(b"unread", a.getsockname())
        await congest(a, b)
        waiting = [asyncio.create_task(c) for c in (a.sendto(BLOCK, b.getsockname()), a.flush())]
        before = time.process_time()
        done, _ = await asyncio.wait(waiting, timeout=0.5)
        self.assertLess(time.process_time() - before, 0.05)
        self.assertFalse(done)
        await a.close()
        for outcome in await asyncio.gather(*waiting, return_exceptions=True):
            self.assertEqual(outcome.errno, errno.EBADF)

    @with_two_sockets
    async def test_a_socket_that_never_waits_lets_other_tasks_run(self, a, b):
        other = asyncio.create_task(asyncio.sleep(0))
        for _ in range(1000):
            await a.sendto(b"", b.getsockname())
        self.assertTrue(other.done())

    @with_two_sockets
    async def test_waits_outlast_the_daemon(self, a, b):
        receiving = asyncio.gather(b.recv(), b.recv())
        self.kill_daemon()
        sending = asyncio.gather(*(a.sendto(data, b.getsockname()) for data in (b"1", b"2")))
        await asyncio.to_thread(self.start_daemon)
        await sending
        self.assertCountEqual(await receiving, [b"1", b"2"])
