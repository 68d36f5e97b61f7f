"""One run of a prompt, a resource or a completer: no transaction, no audit row, no middleware."""

from collections.abc import Callable
from typing import Any, NoReturn

from mcp_tools.calls import failures, limits
from mcp_tools.calls.handlers import Encode, invoke, invoke_async
from mcp_tools.calls.pipeline import OnThread
from mcp_tools.calls.state import CallState, Interruptible, Stopped
from mcp_tools.calls.transactions import NO_EFFECT
from mcp_tools.declarations.completions import Completable
from mcp_tools.declarations.questions import Pending
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import InvalidParams, MCPError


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
        self.time_limit, self.is_async = target.time_limit, target.handler.is_async

    def run(self) -> JSON:
        self.start()
        try:
            return invoke(self.state, self._handler, self.encode)
        except BaseException as error:
            self.fail(error)
        finally:
            self.slot.release()

    def start(self) -> "Read":
        try:
            self.state.check_request(self.target, self.arguments, read_only=True)
            limits.throttle_user(self.state.caller.identity)
            self.slot.take()
            self.state.answers.begin_run()
            self._handler = self.bind()
        except BaseException as error:
            self.slot.release()
            self.fail(error)
        return self

    async def run_async(self, on_thread: OnThread) -> JSON:
        try:
            with Interruptible(self.state):
                return await invoke_async(self._handler, self.encode)
        except GeneratorExit:
            raise
        except BaseException as error:
            self.fail(error)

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
