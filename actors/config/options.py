"""The options of a handle or an assistant, checked."""

import difflib
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypeAlias, TypedDict, get_args

from attrs import field, frozen

from greenroom.providers.contract import Provider
from greenroom.providers.data import JSON, whole
from greenroom.providers.dispatch.routing import Route, route
from greenroom.providers.errors import ArgumentError
from greenroom.providers.limits import Limits
from greenroom.providers.messages import Message

from ..inputs.checks import (
    Input,
    checked_count,
    checked_data,
    checked_history,
    checked_seconds,
    optional_name,
    optional_text,
)
from ..portal import Portal
from ..prompt.prepare import Prompt
from ..prompt.render import FormatContext, format_context
from ..records import as_metadata
from ..tools.invoke import Call, Middleware
from ..tools.structured import Output
from ..tools.tool import Tool, ToolSource, as_tool

WhenBusy: TypeAlias = Literal["queue", "reject", "interrupt", "merge", "steer"]
GuardBy: TypeAlias = Literal["sentence", "reply"]
GuardInput: TypeAlias = Callable[[Message, Any], Message | str | Awaitable[Message | str]]
Summarize: TypeAlias = Callable[[str | None, list[Message]], str | Awaitable[str]]

SUBMIT = "submit_result"


class TurnOptions(TypedDict, total=False):
    """The keywords that say how a turn is answered, but for `schema` and `validate`."""

    system: str | None
    """The system prompt. The history's system messages follow it."""
    tools: Iterable[Tool | ToolSource | Callable[..., Any]]
    """What the model may call: plain functions, and each `Tool` or `MCPServer`."""
    middleware: Iterable[Callable[[Call, Any], Any]]
    """Functions `(call, proceed)` that wrap each tool call, inside the runtime's own."""
    max_steps: int
    """The most tool calls in a turn, 10 by default. After that the model is asked for text."""
    timeout: float | None
    """Seconds for a turn, from when it is first in its conversation's queue. Waits for room or for
    a person count. By default there is no limit.
    """
    input_timeout: float | timedelta | None
    """How long a call waits for a person, as seconds or a `timedelta`. An hour by default."""
    deps: Any
    """Any object, which tools get as `ctx.deps`. It is never stored, shown or logged."""
    format_context: FormatContext
    """A function from a turn's context to the text that the model sees for it."""
    provider: str | Provider | Sequence[str | Provider] | None
    """The providers to use, in order: ids from `Runtime.providers`, or objects of the
    conversation's own. By default, all the runtime's.
    """
    local_only: bool | None
    """Use only providers that keep data on this machine. Once set it stays so, in forks and exports
    too, until a handle says `local_only=False`.
    """
    model: str | None
    """Another model for the first provider. The others keep their own."""
    max_history: int
    """The most messages in the window, 50 by default. System messages stay, and do not count."""
    max_prompt_tokens: int | None
    """The most tokens in a prompt, with its system prompt and tools. By default it is what the
    model takes, where that is known, up to 100,000.
    """
    summarize: bool | Summarize
    """Whether what leaves the window is folded into a summary, or a function `(old, leaving)` that
    writes it. By default it is on only for an `Assistant`.
    """
    briefing: str | None
    """Text that the model sees with this turn's question, and that is never stored."""
    prepare: Callable[[Prompt, Any], Prompt | Awaitable[Prompt]] | None
    """A function `(prompt, turn)`, called before each step, that returns the `Prompt` to send."""
    guard_output: Callable[[str], str | Awaitable[str]] | None
    """Gets the model's text piece by piece. Only what it returns is streamed or stored."""
    guard_by: GuardBy
    """The size of those pieces: `"sentence"`, which is the default, or `"reply"`."""


class CommonOptions(TurnOptions, total=False):
    """Those, and what is said of the conversation itself."""

    messages: Iterable[Input] | None
    """The history that a new conversation starts with. An existing one ignores it."""
    user_id: str | None
    """Who owns the conversation. It is stored with the next message, and kept when a handle omits
    it. In a group, give `user_id` to `send` instead.
    """
    account: str | None
    """Whose bill it is, such as a tenant. It is stored like `user_id`."""
    metadata: Mapping[str, JSON] | None
    """JSON data for tools and providers. It is stored like `user_id`, in place of the old."""
    session_id: str | None
    """The session id that a new conversation starts with. By default it is generated."""
    when_busy: WhenBusy
    """What a message does if a turn is running: `"queue"`, which is the default, `"reject"`,
    `"interrupt"`, `"merge"` or `"steer"`.
    """
    guard_input: GuardInput | None
    """A function `(message, turn)` that checks or changes a user's message before it is stored."""


class ConversationOptions(CommonOptions, total=False):
    """The options of `Runtime.conversation`. An `Assistant` takes all but `assistant`.

    There are two more, which give runs their type. `schema` is a type or a JSON Schema that the
    answer must fit, and `validate(value)` is a further check of your own.
    """

    assistant: str | None
    """The name of the `Assistant` that the conversation begins with. It is stored."""


class ChatOptions(CommonOptions, total=False):
    context: Mapping[str, JSON] | None
    files: Iterable[Any]


PER_TURN = frozenset({*TurnOptions.__annotations__, "schema", "validate"})
COMMON = PER_TURN | CommonOptions.__annotations__.keys()
CODE = (PER_TURN | {"guard_input"}) - {"timeout", "model", "local_only"}
"""These cannot be stored with a turn, so an assistant's handle cannot have them."""


@frozen(kw_only=True, eq=False, repr=False)
class Environment:
    """What a runtime's options are checked against."""

    portal: Portal
    providers: tuple[Provider, ...]
    middleware: tuple[Middleware, ...]
    limits: Limits


@frozen(kw_only=True)
class Binding:
    """What a handle says of its conversation. It is stored with the handle's next message."""

    user_id: str | None = None
    account: str | None = None
    metadata: Mapping[str, JSON] | None = field(default=None, repr=False)
    assistant: str | None = None
    local_only: bool | None = None
    session_id: str | None = None
    messages: tuple[Message, ...] = ()
    guard: GuardInput | None = None
    code: tuple[str, ...] = ()
    """Which of the `CODE` options it has."""
    seen: str | None = None
    """The revision that its sends, answers and erasures are meant for, if only for one."""


@frozen(kw_only=True, repr=False)
class Options:
    handle: Binding
    when_busy: WhenBusy | None
    system: str | None
    tools: tuple[Tool | ToolSource, ...]
    middleware: tuple[Middleware, ...]
    """The runtime's layers, then the conversation's."""
    schema: Any
    validate: Any
    output: Output | None
    max_steps: int
    timeout: float | None
    input_timeout: float | None
    deps: Any
    format_context: FormatContext
    route: Route
    provider_ids: tuple[str, ...] | None
    """Of the providers that it is limited to. One that is not the runtime's is `own ID`."""
    max_history: int
    max_prompt_tokens: float | None
    summarize: bool | Summarize
    briefing: str | None
    prepare: Callable[[Prompt, Any], Any] | None
    guard_output: Callable[[str], Any] | None
    guard_by: GuardBy
    unattended: bool = False
    """Nobody could find its turn, so none of its tools may wait for a person."""


def check_names(given: Iterable[str], known: Iterable[str]) -> None:
    for name in set(given).difference(known):
        close = difflib.get_close_matches(str(name), known, 1)
        hint = f"did you mean `{close[0]}`?" if close else f"use {', '.join(sorted(known))}."
        raise ArgumentError(f"There is no option `{name}`: {hint}")


def checked_options(environment: Environment, given: Mapping[str, Any]) -> Options:
    """Raises `ArgumentError` for an option that is unknown or of the wrong kind."""
    check_names(given, _KNOWN)
    get, limits, portal = given.get, environment.limits, environment.portal
    system, schema, validate = get("system"), get("schema"), get("validate")
    optional_text(system, "`system`")
    if not _PROMPT.isdisjoint(given):
        _check_prompt_options(given, limits)
    briefing = get("briefing")
    render = get("format_context") or format_context
    if not callable(render):
        raise ArgumentError("`format_context` must be a function from the context to text.")
    tools = tuple(
        tool if isinstance(tool, ToolSource) else as_tool(tool)
        for tool in _listed(get("tools"), "tools")
    )
    check_tool_names([tool.name for tool in tools if isinstance(tool, Tool)])
    local_only = None if get("local_only") is None else bool(get("local_only"))
    routed = route(environment.providers, get("provider"), get("model"), bool(local_only))
    seed: Iterable[Input] | None = get("messages")
    metadata = checked_data(get("metadata"), "`metadata`", limits)
    return Options(
        handle=Binding(
            user_id=optional_name(get("user_id"), "user_id"),
            account=optional_name(get("account"), "account"),
            metadata=None if metadata is None else as_metadata(metadata),
            assistant=optional_name(get("assistant"), "assistant"),
            local_only=local_only,
            session_id=optional_name(get("session_id"), "session_id"),
            messages=checked_history(seed, limits) if seed else (),
            guard=get("guard_input"),
            code=tuple([name for name in given if name in CODE and _is_set(given[name], name)]),
        ),
        when_busy=checked_policy(get("when_busy")),
        system=system and whole(system),
        tools=tools,
        middleware=environment.middleware + checked_middleware(get("middleware")),
        schema=schema,
        validate=validate,
        output=None
        if schema is None and validate is None
        else Output(schema, portal.callback(validate) if callable(validate) else validate),
        max_steps=checked_count(get("max_steps", 10), "max_steps", 0),
        timeout=checked_seconds(get("timeout"), "timeout"),
        input_timeout=checked_seconds(get("input_timeout", 3600), "input_timeout"),
        deps=get("deps"),
        format_context=render,
        route=routed,
        provider_ids=None
        if get("provider") is None
        else tuple(p.id if p in environment.providers else f"own {p.id}" for p in routed.providers),
        max_history=checked_count(get("max_history", 50), "max_history", 1),
        max_prompt_tokens=get("max_prompt_tokens"),
        summarize=get("summarize") or False,
        briefing=whole(briefing) if briefing and briefing.strip() else None,
        prepare=get("prepare"),
        guard_output=get("guard_output"),
        guard_by=get("guard_by", "sentence"),
    )


_KNOWN = COMMON | {"assistant"}
_HOOKS = ("prepare", "guard_input", "guard_output")
_PROMPT = frozenset({*_HOOKS, "guard_by", "briefing", "summarize", "max_prompt_tokens"})


def _check_prompt_options(given: Mapping[str, Any], limits: Limits) -> None:
    for name in _HOOKS:
        if (hook := given.get(name)) is not None and not callable(hook):
            raise ArgumentError(f"`{name}` must be a function, not {type(hook).__name__}.")
    if given.get("guard_by", "sentence") not in get_args(GuardBy):
        raise ArgumentError('`guard_by` must be "sentence" or "reply".')
    briefing = optional_text(given.get("briefing"), "`briefing`")
    limits.check("message_bytes", len(whole(briefing or "").encode()), "The briefing")
    if not (isinstance(summarize := given.get("summarize"), bool | None) or callable(summarize)):
        raise ArgumentError("`summarize` must be True, False or a function.")
    if given.get("max_prompt_tokens") is not None:
        checked_count(given["max_prompt_tokens"], "max_prompt_tokens", 100)


def _is_set(value: object, name: str) -> bool:
    return bool(value) if name in ("tools", "middleware") else value is not None


def check_tool_names(names: Sequence[str]) -> None:
    if SUBMIT in names:
        raise ArgumentError(f'The tool name "{SUBMIT}" is kept for structured output: rename it.')
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ArgumentError(
            f'Two tools are called "{twice}": rename one, or give its MCPServer a prefix.'
        )


def check_unattended(tools: Iterable[Tool | ToolSource]) -> None:
    for tool in tools:
        if isinstance(tool, Tool) and (tool.approval or not tool.execute):
            raise ArgumentError(
                f"Nobody could answer a tool in chat() or a delegated turn, and {tool.name} waits "
                "for a person: use conversation(), or a hand-off."
            )


def check_within_turn(tools: Iterable[Tool | ToolSource]) -> None:
    """For a turn with no assistant, whose options end with it."""
    for tool in tools:
        if isinstance(tool, Tool) and tool.outlives_turn:
            raise ArgumentError(
                f"A call of {tool.name} goes on after its turn, so any process must be able to "
                "find it: give the tool to an Assistant."
            )


def checked_middleware(given: object) -> tuple[Middleware, ...]:
    layers = _listed(given, "middleware")
    if not all(map(callable, layers)):
        raise ArgumentError("Each middleware must be an `async def layer(call, proceed)`.")
    return layers


def checked_policy(value: Any) -> WhenBusy | None:
    policies: tuple[WhenBusy, ...] = get_args(WhenBusy)
    if value is not None and value not in policies:
        raise ArgumentError(f"`when_busy` must be one of {', '.join(policies)}.")
    return None if value is None else policies[policies.index(value)]


def _listed(value: object, what: str) -> tuple[Any, ...]:
    if value is None:
        return ()
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise ArgumentError(f"`{what}` must be a list.")
    return tuple(value)
