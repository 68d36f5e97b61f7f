import asyncio
from contextlib import suppress


class Alarm:
    """A sleep that can be cut short. An idle stream has two, so it is lighter than an Event."""

    __slots__ = ("_sleeper",)

    def __init__(self) -> None:
        self._sleeper: asyncio.Future[None] | None = None

    def set(self) -> None:
        """From here on a ring counts, even one that comes before the sleep."""
        self._sleeper = asyncio.get_running_loop().create_future()

    async def sleep(self, seconds: float) -> None:
        assert self._sleeper is not None
        timer = self._sleeper.get_loop().call_later(seconds, _wake, self._sleeper)
        try:
            await self._sleeper
        finally:
            timer.cancel()

    def ring(self) -> None:
        """From any thread."""
        if (sleeper := self._sleeper) is not None and not sleeper.done():
            with suppress(RuntimeError):  # A tool's thread can outlive the loop.
                sleeper.get_loop().call_soon_threadsafe(_wake, sleeper)


def _wake(sleeper: asyncio.Future[None]) -> None:
    if not sleeper.done():
        sleeper.set_result(None)
