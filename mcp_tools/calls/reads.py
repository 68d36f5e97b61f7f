"""One run of a prompt, a resource or a completer. It keeps nothing, and has no audit row."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from mcp_tools.calls import failures, limits
from mcp_tools.calls.invocation import Encode, invoke, invoke_async
from mcp_tools.calls.links import returned_by
from mcp_tools.calls.pipeline import OnThread
from mcp_tools.calls.state import CallState, Interruptible, Stopped
from mcp_tools.calls.unit import NO_EFFECT, Unit
from mcp_tools.declarations.questions import Pending
from mcp_tools.declarations.resources import Completable
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import InvalidParams, MCPError
from mcp_tools.site.middleware import needs_site_pass

logger = logging.getLogger("mcp_tools")


class Read:
    """Driven as a ToolRun is, but its failures are JSON-RPC errors. It comes authorized."""

    streams = False
    effect_of_stopping = NO_EFFECT

    def __init__(
        self,
        state: CallState,
        target: Completable,
        arguments: JSON,
        encode: Encode,
        not_found: MCPError | None = None,
    ) -> None:
        self.state, self.target, self.arguments = state, target, arguments
        self.name, self.encode, self.not_found = target.name, encode, not_found
        self.slot = limits.call_slot(state.caller.identity)
        self.time_limit = target.time_limit
        self.is_async = target.handler.is_async and not needs_site_pass()

    def run(self) -> JSON:
        try:
            self.admit()
            with self.open_unit() as unit:
                result = self.state.caller.in_site(self._read)
                return self.conclude(result, unit)
        except BaseException as error:
            self.fail(error)
        finally:
            self.slot.release()

    def start(self) -> JSON | None:
        try:
            self.admit()
            with self.open_unit() as unit:  # Whatever a validator writes cannot leave this thread.
                self._handler = self.bind()
                unit.end_reading()
            self._unit = self.open_unit()
        except BaseException as error:
            self.slot.release()
            self.fail(error)
        return None

    async def run_async(self, on_thread: OnThread) -> JSON:
        unit = self._unit
        with unit.watching():
            try:
                with Interruptible(self.state), returned_by(self.target, self.state.caller):
                    result = await invoke_async(self._handler, self.encode)
                return await unit.end_async(partial(self.conclude, result, unit), succeeded=True)
            except GeneratorExit:
                raise
            except BaseException as error:
                await unit.end_async(unit.discard, succeeded=False)
                self.fail(error)

    def admit(self) -> None:
        self.state.check_request(self.target, self.arguments, read_only=True)
        limits.throttle_user(self.state.caller.identity)
        self.slot.take()
        self.state.answers.begin_run()

    def open_unit(self) -> Unit:
        return Unit(self.state, self.name, is_read=True, is_async=self.target.handler.is_async)

    def conclude(self, result: JSON, unit: Unit) -> JSON:
        if notice := unit.end_reading():  # Its result has no place for one.
            logger.warning("%r: %s", self.name, notice)
        unit.commit(result)
        return result

    def _read(self) -> JSON:
        with returned_by(self.target, self.state.caller):
            return invoke(self.state, self.bind(), self.encode)

    def bind(self) -> Callable[[], Any]:
        context = self.state.caller.context(self.state)
        return self.target.handler.contract.bind(self.arguments, context).run

    def authorize(self) -> None:
        pass

    def abandon(self) -> None:
        pass

    def fail(self, error: BaseException) -> NoReturn:
        error = failures.sole_cause(error)
        if isinstance(error, Pending | MCPError | Stopped):
            raise error
        failure = failures.explain(error, self.name)
        if failure.not_found and self.not_found:
            raise self.not_found
        raise (MCPError if failure.reference else InvalidParams)(failure.message)


class Completion(Read):
    def __init__(
        self, state: CallState, target: Completable, argument: str, typed: str, others: JSON
    ) -> None:
        super().__init__(state, target, others, lambda found: {"completion": found})
        self.argument, self.typed, self.is_async = argument, typed, False

    def bind(self) -> Callable[[], Any]:
        context = self.state.caller.context()
        return lambda: self.target.suggest(self.argument, self.typed, self.arguments, context)
