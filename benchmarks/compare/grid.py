"""The systems and the workloads. A cell is one system under one workload."""

from dataclasses import dataclass, field, replace

SLACK = 1.25
"""Streams are on time while the p99 of a turn's time is within this many times the ideal."""
MOST_STALL_MS = 150
"""They are held if they are on time and the loop never stalls for longer than this."""
HELD_FOR = 300


@dataclass(frozen=True)
class System:
    title: str
    adapter: str
    """`MODULE:FUNCTION`. `load.py` says what it must do."""
    loop: str = "uvloop"
    options: dict = field(default_factory=dict)
    framework: bool = False
    variant: bool = False
    """Greenroom with something other than its defaults."""
    optional: bool = False
    tls: bool = False
    beside: str | None = None
    """It is that system again, on the other Greenroom that `--baseline` names."""
    as_shipped: bool = False
    """That other Greenroom may change the collector's settings, if it would."""
    one_turn_from: int | None = None
    """With this many conversations each gets one turn, since two would take too long."""
    short: bool = True
    """It takes the short workloads."""
    guess: int | None = None
    """If it takes the `service` load: where the search for the streams that it holds begins."""

    @property
    def peer(self):
        return self.adapter.startswith("peers:")

    @property
    def remote(self):
        return self.adapter.startswith("remote:")


def _service(title, adapter, guess, **options):
    return System(f"Greenroom, {title}", adapter, options=options, short=False, guess=guess)


def _framework(title, adapter, guess, **fields):
    return System(title, f"peers:{adapter}", framework=True, guess=guess, **fields)


def _variant(title, adapter="ours:in_loop", loop="trio", **fields):
    return System(f"Greenroom, {title}", adapter, loop, variant=True, **fields)


def _baseline(title, beside, as_shipped=False, **options):
    return _variant(title, beside=beside, as_shipped=as_shipped, options=options, optional=True)


SYSTEMS = {
    "service": _service("every delta", "ours:service", 1500),
    "service-updates": _service("`updates(every=1)`", "ours:service", 1500, every=1),
    "service-tuned": replace(
        _service("`updates(every=1)`, collector tuned", "ours:service", 1500, every=1, tuned=True),
        optional=True,
    ),
    "serve": _service("`greenroom serve`", "remote:serve", 750),
    "channel": _service("a Telegram bot", "remote:channel", 1000),
    "greenroom": System("Greenroom", "ours:in_loop", "trio"),
    "sqlite": _variant("SQLite", options={"sqlite": True}),
    "asyncio": _variant("asyncio", loop="uvloop", options={"interface": "greenroom.aio"}),
    "responses": _variant("Responses API", options={"protocol": "OpenAIResponses"}),
    "anthropic": _variant("Messages API", options={"protocol": "Anthropic"}),
    "updates": _variant("throttled updates", "ours:by_updates"),
    "sync": _variant("threads", "ours:in_threads", optional=True),
    "tls": _variant("TLS", tls=True, optional=True),
    "assistant": _variant("an assistant on SQLite", options={"sqlite": True, "assisted": True}),
    "baseline": _baseline("baseline", "greenroom"),
    "baseline-sqlite": _baseline("baseline on SQLite", "sqlite", sqlite=True),
    "shipped": _baseline("baseline as shipped", "greenroom", as_shipped=True),
    "shipped-sqlite": _baseline("baseline as shipped, on SQLite", "sqlite", True, sqlite=True),
    "agno": _framework("Agno", "agno", 120),
    "agno-async": _framework(
        "Agno, `AsyncSqliteDb`", "agno", 100, options={"async_store": True}, short=False
    ),
    "openai-agents": _framework("OpenAI Agents", "openai_agents", 100, one_turn_from=1000),
    "langgraph": _framework("LangGraph", "langgraph", 75, one_turn_from=250),
    "pydantic-ai": _framework("Pydantic AI", "pydantic_ai", 50, one_turn_from=250),
    "openai": System("openai SDK alone", "peers:openai_sdk", guess=250),
    "bare": System("Bare socket loop", "bare:sockets"),
    "bare-trio": System("Bare trio loop", "bare:trio_tasks", "trio"),
}


@dataclass(frozen=True)
class Workload:
    title: str
    streams: int
    model: str = "paced"
    turns: int = 2
    tool: bool = False
    spread: float = 0.1
    """The conversations start within this part of an ideal turn."""
    deltas: int = 100


WORKLOADS = {
    "service": Workload("Service", 200, "service", spread=2, deltas=140),
    "on-time": Workload("Streams on time", 200, "service", spread=2, deltas=140),
    "held": Workload("Streams held", 200, "service", spread=2, deltas=140),
    "paced-250": Workload("Paced, 250", 250),
    "paced-1000": Workload("Paced, 1,000", 1000),
    "burst": Workload("Burst, 20", 20, "burst", turns=10, spread=0),
    "tool": Workload("Tool call, 50", 50, tool=True),
    "latency": Workload("Latency", 500, "stamped", spread=1),
    "soak": Workload("Soak", 40),
}
SEARCHES = ["on-time", "held"]
HEADLINE = ["service", *SEARCHES]
SHORT = ["paced-250", "paced-1000", "burst", "tool"]


def takes(name, workload):
    """Whether there is such a cell."""
    system = SYSTEMS[name]
    if workload in HEADLINE:
        return bool(system.guess)
    if workload == "latency":
        return system.adapter == "ours:in_loop"
    return name == "greenroom" if workload == "soak" else system.short
