"""Crossing between the application's threads and the runtime's own."""

import contextvars
import inspect
import math
import os
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar, cast

import outcome
import trio

from greenroom.actors.portal import TRIO, Flag, Portal, Wakers
from greenroom.providers.errors import ArgumentError

from ..guest import Guest
from ..supervisor import not_open
from .alarms import Alarms, Sleeper

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_FLAG_POLL = 0.02
"""A `threading.Event` can wake only a thread, and a thread for each would cost more."""


def finish(awaitable: Awaitable[T]) -> T:
    """The result of the runtime's async code. Through this portal it blocks and never suspends."""
    try:
        next(awaitable.__await__())
    except StopIteration as stop:
        return cast(T, stop.value)
    raise AssertionError("A blocking call tried to suspend.")


class _Local(threading.local):
    sleeper: Sleeper | None = None
    """What this thread has signed up for."""


class ThreadPortal(Portal):
    flag = threading.Event

    def __init__(self, blocking: Callable[[Any, "ThreadPortal"], object]) -> None:
        """`blocking` gives a delivery the form in which a thread can use it."""
        self._blocking = blocking
        self.guest = Guest()
        self._process = os.getpid()
        self._local, self._alarms = _Local(), Alarms()
        self._callbacks = trio.CapacityLimiter(math.inf)
        self._started: Future[trio.lowlevel.TrioToken] = Future()
        # A daemon, so that a runtime opened for the life of the program does not hold up its exit.
        run = partial(trio.run, self.guest.main, self._ready, instruments=[self._alarms])
        self._thread = threading.Thread(target=run, name="greenroom", daemon=True)

    def _ready(self) -> None:
        self._started.set_result(trio.lowlevel.current_trio_token())

    @contextmanager
    def running(self) -> Iterator[None]:
        self._thread.start()
        try:
            yield
        finally:
            self._started.result().run_sync_soon(self.guest.dismiss)
            self._thread.join()

    @property
    def forked(self) -> bool:
        return os.getpid() != self._process

    def _check_caller(self) -> None:
        if threading.current_thread() is self._thread:
            raise ArgumentError("A blocking call would stall async code: use a plain function.")
        if self.forked:
            raise ArgumentError("A runtime does not survive a fork: open one in each worker.")

    def _soon(self, function: Callable[..., object], *args: object) -> None:
        """Have the runtime's thread call it, with this one's context variables."""
        self._check_caller()
        try:
            self._started.result().run_sync_soon(contextvars.copy_context().run, function, *args)
        except trio.RunFinishedError:
            raise not_open() from None

    async def enter(self, function: Callable[[], Awaitable[T]]) -> T:
        answer: SimpleQueue[outcome.Outcome[T]] = SimpleQueue()
        scope = trio.CancelScope()
        self._soon(self.guest.start, function, scope, answer.put)
        try:
            result = answer.get()
        except BaseException:  # Ctrl-C
            with suppress(trio.RunFinishedError):
                self._started.result().run_sync_soon(scope.cancel)
            raise
        return result.unwrap()

    def call(self, function: Callable[[], T]) -> T:
        def without_a_task() -> None:
            is_open = self.guest.nursery is not None
            answer.put(outcome.capture(function) if is_open else outcome.Error(not_open()))

        ended = not self._thread.is_alive() and not self.forked
        if ended or threading.current_thread() is self._thread:
            return function()
        answer: SimpleQueue[outcome.Outcome[T]] = SimpleQueue()
        self._soon(without_a_task)
        return answer.get().unwrap()

    async def wait(self, wakers: Wakers, seconds: float = math.inf) -> None:
        # The first call only signs up. The caller looks again before the second, which sleeps, so
        # nothing that happens in between is missed.
        sleeper = self._local.sleeper
        if sleeper and sleeper.wakers is wakers:
            self._check_caller()
            self._local.sleeper = None
            if not sleeper.sleep(seconds):
                self._local.sleeper = sleeper
        else:
            self._local.sleeper = Sleeper(wakers, self._alarms)

    async def check_cancelled(self) -> None:
        pass

    async def checkpoint(self) -> None:
        pass

    def now(self) -> float:
        return time.monotonic()

    def cancellation(self) -> Callable[[], bool]:
        return lambda: False

    def needs_thread(self, function: Callable[..., Any]) -> bool:
        return not any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    def callback(self, function: F) -> F:
        async def in_thread(*args: object) -> object:
            result = await trio.to_thread.run_sync(
                function, *args, abandon_on_cancel=True, limiter=self._callbacks
            )
            return await result if inspect.isawaitable(result) else result

        def call(*args: object) -> object:
            return in_thread(*args) if self.guest.nursery else function(*args)

        return cast(F, call) if self.needs_thread(function) else function

    def seen_from(self, function: Callable[..., Any]) -> Portal:
        return self if self.needs_thread(function) else TRIO

    def present(self, delivery: Any, function: Callable[..., Any]) -> Any:
        return self._blocking(delivery, self) if self.needs_thread(function) else delivery

    def layer(self, middleware: F) -> F:
        def layer(call: object, proceed: Callable[..., Awaitable[object]]) -> object:
            return middleware(call, partial(trio.from_thread.run, proceed))

        return cast(F, self.callback(layer)) if self.needs_thread(middleware) else middleware

    async def until_set(self, flag: Flag) -> None:
        while not flag.is_set():
            await trio.sleep(_FLAG_POLL)
