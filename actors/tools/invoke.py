"""One tool call: its arguments checked, its middleware, its approval, and its result."""

import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, Protocol, TypeAlias, cast

import trio
from attrs import evolve, field, frozen

from greenroom.providers.data import EMPTY, JSON, frozen_data, whole
from greenroom.providers.errors import ArgumentError, LimitError, ToolError, first_exception
from greenroom.providers.limits import Limits
from greenroom.providers.log import log
from greenroom.providers.messages import FilePart
from greenroom.providers.shared import Outside

from ..portal import Unwinding, call_hook
from .context import ToolContext, live
from .files import split_result
from .results import as_json
from .threads import Threads
from .tool import Tool

_LONGEST_ERROR = 20_000
_EDIT_CHANGED = (
    "The tool did not run: the application would have changed the approver's arguments to ones "
    "that nobody has seen. Call it again with theirs, so that they are asked about the result."
)
_NOT_THE_TOOLS = (trio.Cancelled, KeyboardInterrupt, GeneratorExit)


@frozen
class Call:
    """A tool call, as middleware sees it. `args` is JSON data that fits the tool's schema."""

    tool: Tool
    args: Mapping[str, JSON] = field(repr=False, converter=frozen_data)
    ctx: ToolContext

    @property
    def name(self) -> str:
        """The tool's name."""
        return self.tool.name

    @property
    def call_id(self) -> str:
        """The call's id, which no other call of the conversation has."""
        return self.ctx.call_id

    def with_args(self, **changes: JSON) -> "Call":
        """This call with some arguments changed, to hand to `proceed`."""
        return evolve(self, args={**self.args, **changes})


class Proceed(Protocol):
    async def __call__(self, call: Call | None = None, /) -> JSON:
        """Run the inner layers and the tool. Returns its result as JSON, or raises as it did.

        Any `File` in the result is still in its place.
        """


Middleware: TypeAlias = Callable[[Call, Proceed], Awaitable[Any]]
"""`async def layer(call, proceed)`. It returns the result, or raises `ToolError` to refuse."""


Outcome: TypeAlias = tuple[JSON, Sequence[FilePart], str | None]


class AskPerson(Protocol):
    async def __call__(self, call: Call, *, approval: bool) -> JSON:
        """The result that a person gives, or the arguments they approve.

        Raises `ToolError` if they do neither, and `Edited`.
        """


class Edited(Unwinding):
    """Unwinds the middleware, so that an approver's arguments pass it just as the model's did."""

    def __init__(self, edited: Mapping[str, JSON]) -> None:
        self.edited = edited


class Deferred(Unwinding):
    """Unwinds the middleware, which runs again when the call does, in the background."""

    def __init__(self, shown: Mapping[str, JSON] | None, *, waits: bool) -> None:
        self.shown = shown
        """The arguments that were approved, or that it `waits` to have approved."""
        self.waits = waits


async def invoke(
    tool: Tool,
    args: Mapping[str, JSON],
    ctx: ToolContext,
    *,
    layers: Sequence[Middleware],
    ask: AskPerson,
    asked: bool,
    in_turn: bool,
    outside: Outside,
    callback: Callable[[Any], Any],
    threads: Threads,
    limits: Limits,
) -> Outcome:
    """Carry out a call. Returns `(result, files, None)`, or `(None, (), what the model is told)`.

    Nothing that a tool or a layer raises gets out, but for cancellation and Ctrl-C. `in_turn`, it
    raises `Deferred` for a call that belongs in the background. If a person was `asked` before,
    their verdict counts whatever the tool has come to need since.
    """
    clock = trio.move_on_after(tool.timeout or math.inf)
    what = f"The result of {tool.name}"
    begun: bool | None = None
    """Whether it has had a thread, if it asked for one."""
    approved: list[tuple[Call, JSON]] = []
    """Each call that was put to a person, and the arguments that they approved."""
    put_to_person: Mapping[str, JSON] = EMPTY
    """The arguments that they were last asked about."""
    edited: Mapping[str, JSON] | None = None
    """Those that they put in their place, if they did."""
    if in_turn and tool.background and not tool.approval and not asked:
        layers = ()

    async def needs_approval(call: Call) -> bool:
        if edited is not None or not (asked or call.tool.approval):
            return False
        when = call.tool.rule.when
        return asked or when is None or bool(await call_hook(callback(when), call))

    async def ask_off_the_clock(call: Call, approval: bool) -> JSON:
        nonlocal put_to_person
        put_to_person = call.args
        left, clock.deadline = clock.deadline - trio.current_time(), math.inf
        try:
            return await ask(call, approval=approval)
        finally:
            clock.deadline = trio.current_time() + left

    @asynccontextmanager
    async def thread() -> AsyncIterator[None]:
        nonlocal begun
        begun = bool(begun)
        async with threads.held_by(ctx.user_id or ctx.conversation_id):
            begun = True
            yield

    async def run(call: Call) -> object:
        # A tool may change its arguments, so a second try gets new ones.
        arguments = unused.pop() if unused and call is first else call.tool.arguments(call.args)
        if call.tool.execute is None:
            return await ask_off_the_clock(call, approval=False)
        if edited is not None and not _is_as_approved(call.args, edited, put_to_person):
            raise ToolError(_EDIT_CHANGED)
        shown = None if edited is None else call.args
        if await needs_approval(call):
            if call.tool.rule.by and in_turn and not asked:
                raise Deferred(call.args, waits=True)
            if not any(put == call for put, _ in approved):
                approved.append((call, await ask_off_the_clock(call, approval=True)))
            if (shown := next(args for put, args in approved if put == call)) != call.args:
                arguments = call.tool.arguments(shown)
        if call.tool.background and in_turn:
            raise Deferred(shown, waits=False)
        return await _execute(call, arguments, outside, thread)

    try:
        with live(ctx, limits), clock:
            first = Call(tool, args, ctx)
            unused = [tool.arguments(first.args)]
            try:
                result = await _through(layers, run, first, what, limits)
            except* Edited as edits:
                edited = cast(Edited, first_exception(edits)).edited
                result = await _through(layers, run, Call(tool, edited, ctx), what, limits)
            return *await split_result(result, what, ctx.call_id, limits), None
    except BaseException as error:
        if isinstance(error, _NOT_THE_TOOLS):
            raise
        if isinstance(error, BaseExceptionGroup) and (ours := error.subgroup(_NOT_THE_TOOLS)):
            raise ours from None
        if isinstance(cause := first_exception(error), Deferred):
            raise cause from None
        return None, (), _explain(error, tool, ctx)
    log.warning("tool timed out", tool=tool.name, turn_id=ctx.turn_id, seconds=tool.timeout)
    if begun is False:
        return None, (), f"{tool.name} did not run: the server was too busy. Call it again."
    late = f"{tool.name} gave no result within its timeout of {tool.timeout:g} s."
    return None, (), f"{late} Whether it took effect is unknown."


async def _through(
    layers: Sequence[Middleware],
    run: Callable[[Call], Awaitable[object]],
    call: Call,
    what: str,
    limits: Limits,
) -> object:
    async def proceed(changed: Call | None = None, /) -> JSON:
        result = await _through(layers[1:], run, changed or call, what, limits)
        return as_json(result, what, limits, files=[])

    return await (layers[0](call, proceed) if layers else run(call))


def _is_as_approved(
    args: Mapping[str, JSON], written: Mapping[str, JSON], shown: Mapping[str, JSON]
) -> bool:
    """Middleware may put back an argument that an edit left out, but only as it was shown."""
    put_back = {name: shown[name] for name in args if name in shown}
    return args == {**put_back, **written}


async def _execute(
    call: Call,
    arguments: dict[str, Any],
    outside: Outside,
    thread: Callable[[], AbstractAsyncContextManager[None]],
) -> object:
    signature = call.tool.signature
    assert signature is not None and call.tool.execute is not None
    bound = partial(call.tool.execute, **arguments | dict.fromkeys(signature.contexts, call.ctx))
    await trio.lowlevel.checkpoint_if_cancelled()
    if signature.is_async:
        return await outside(bound())
    # With a limiter of trio's, abandoned threads would keep their places and starve others.
    async with thread():
        [result] = await trio.to_thread.run_sync(
            lambda: [bound()],  # Trio refuses a bare coroutine, which a sync wrapper may return.
            abandon_on_cancel=True,
            limiter=trio.CapacityLimiter(1),
            thread_name=call.name,
        )
    return await outside(result) if inspect.isawaitable(result) else result


def _explain(error: BaseException, tool: Tool, ctx: ToolContext) -> str:
    cause = first_exception(error)
    if not isinstance(cause, ToolError):
        log.error("tool failed", error, tool=tool.name, turn_id=ctx.turn_id, call_id=ctx.call_id)
    # These hold Greenroom's words, or words meant for the model. Any other may hold a secret.
    if not isinstance(cause, ToolError | ArgumentError | LimitError):
        return f"{tool.name} failed with {type(cause).__name__}."
    text = str(cause).strip() or f"{tool.name} failed."
    return whole(text if len(text) <= _LONGEST_ERROR else f"{text[:_LONGEST_ERROR]} …")
