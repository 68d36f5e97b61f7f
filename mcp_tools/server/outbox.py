from collections.abc import Awaitable

from mcp_tools.threads.alarms import Alarm

# What one request may send ahead of its response. Counting what was sent, not what is unread,
# bounds memory even on daphne, which buffers for a slow reader without ever pushing back.
BUDGET = 4_000_000


class Outbox:
    """Messages on their way to the client. Any thread may add one."""

    def __init__(self) -> None:
        self._messages: list[bytes] = []
        self._alarm: Alarm | None = None  # Until someone waits.
        self._sent = 0
        self.is_open = False  # Whether the reply has to be a stream.
        self.is_closed = False

    @property
    def is_empty(self) -> bool:
        return not self._messages

    def has_room_for(self, message: bytes) -> bool:
        return self._sent + len(message) <= BUDGET

    def put(self, message: bytes) -> None:
        if not self.is_closed:
            self._sent += len(message)
            self._messages.append(message)
            self.open()

    def open(self) -> None:
        self.is_open = True
        if self._alarm:
            self._alarm.ring()

    def close(self) -> None:
        self.is_closed = True
        if self._alarm:
            self._alarm.ring()

    def take(self) -> list[bytes]:
        # Not a swap for a new list: another thread may be about to append to this one.
        taken = self._messages[:]
        del self._messages[: len(taken)]
        return taken

    def wait(self, timeout: float, *, until_open: bool = False) -> Awaitable[None]:
        """Until there is something to send, or the time is up."""
        self._alarm = self._alarm or Alarm()
        self._alarm.set()  # First, so that a message added after the look below rings.
        if self._messages or self.is_closed or (until_open and self.is_open):
            self._alarm.ring()
        return self._alarm.sleep(timeout)
