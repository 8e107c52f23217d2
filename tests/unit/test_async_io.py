import asyncio
import socket

from weighthostd.common import async_io


def test_a_peer_that_connects_as_the_wait_is_cancelled_stays_in_the_backlog():
    async def race(listener, peer):
        errors, loop = [], asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, context: errors.append(context))
        waiting = asyncio.create_task(async_io.accept(listener))
        await asyncio.sleep(0)
        peer.connect(listener.getsockname())
        loop.call_soon(waiting.cancel)  # It runs just before the loop's reader.
        await asyncio.wait([waiting])
        assert waiting.cancelled() and errors == []
        with await async_io.accept(listener) as accepted:
            assert not accepted.getblocking()

    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as peer:
        listener.bind("")
        listener.listen()
        listener.setblocking(False)
        asyncio.run(race(listener, peer))
