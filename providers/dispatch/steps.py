"""The step loop: ask a model, run the tools it calls, and ask again."""

import math
import random
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Protocol, TypeAlias

import trio

from ..contract import Provider
from ..errors import NoProviderError, ProviderError
from ..log import log
from ..messages import Usage
from .gate import LONGEST_WAIT, Gates
from .routing import Needs, Route, choose

_TRIES = 3  # Of one step on one provider.
_BACKOFF = 0.5
_SILENCE = 10.0
_NOTHING = Usage(0, 0)

Aside: TypeAlias = Callable[[], AbstractAsyncContextManager[None]]


class Turn(Protocol):
    """What the step loop needs from the turn that it answers."""

    @property
    def user(self) -> str:
        """Whose share of a provider's limits this turn spends."""

    @property
    def ids(self) -> Mapping[str, str]:
        """The fields that name this turn in a log."""

    @property
    def needs(self) -> Needs: ...

    def status(self, message: str) -> None: ...

    async def open(self, provider: Provider, model: str | None) -> None:
        """Have a session on `provider`: the conversation's present one, if it still fits."""

    async def before_step(self) -> None:
        """Ask the application for leave to make a request. What it raises ends the turn."""

    def prompt_tokens(self) -> int:
        """A rough size of the next request."""

    async def step(self, aside: Aside) -> None:
        """Take one step in the open session. A tool call within it runs inside `aside()`.

        A provider's fault, of whatever type, comes out as `ProviderError`, and its session is
        closed. What the step wrote stays until `discard`.
        """

    @property
    def step_usage(self) -> Usage:
        """What the last step spent, however it ended."""

    def discard(self) -> None:
        """Void what the failed step wrote, if anything."""

    def shrink(self) -> bool:
        """Leave older messages out of this provider's prompt. False if none are left to drop."""

    def leave_out_files(self) -> bool:
        """Do without the files of earlier messages that got no answer. False if there are none."""

    async def call_tools(self) -> bool:
        """Run the calls that the last step asked for. False if it asked for none."""

    async def conclude(self) -> bool:
        """Take the last reply as the answer. False if the model must be asked again."""


async def answer(turn: Turn, route: Route, gates: Gates) -> None:
    """Take steps until `turn` has its answer.

    Raises `NoProviderError` if none could be asked, and `ProviderError` if all that could have
    failed. What the last of them wrote then stays, since the user has seen it.
    """
    provider = None
    while True:
        provider = await _Attempts(turn, route, gates).until_whole(provider)
        if not await turn.call_tools() and await turn.conclude():
            return


class _Attempts:
    """All the tries at one step. Tools run between steps, so no try here can repeat one."""

    def __init__(self, turn: Turn, route: Route, gates: Gates) -> None:
        self._turn, self._route, self._gates = turn, route, gates
        self._failures: list[tuple[Provider, ProviderError]] = []
        self._given_up: list[Provider] = []

    async def until_whole(self, provider: Provider | None) -> Provider:
        """Get one whole reply, from `provider` if it still serves. Returns who gave it."""
        turn = self._turn
        while True:
            provider, model = self._choose(provider)
            if not (error := await self._open(provider, model)):
                if turn.needs.lacking(provider):  # Some learn what they can do only once open.
                    continue
                await turn.before_step()
                try:
                    if await self._ask(provider):
                        return provider
                    continue
                except ProviderError as failure:
                    error = failure
            provider = await self._recover(provider, error)

    def _choose(self, prefer: Provider | None) -> tuple[Provider, str | None]:
        try:
            return choose(
                self._route, self._turn.needs, self._gates, prefer=prefer, without=self._given_up
            )
        except NoProviderError:
            if not (self._failures or self._turn.leave_out_files()):
                raise
        if self._failures:
            raise _summary(self._failures)
        return self._choose(prefer)

    async def _open(self, provider: Provider, model: str | None) -> ProviderError | None:
        gate = self._gates[provider]
        if (held := gate.held_for()) and not _has_time(held):
            message = (
                f'"{provider.id}" asked for a wait of {math.ceil(held)} s, which is past the '
                "turn's `timeout`: send again later, or add a provider to fall back on."
            )
            return ProviderError(message, status=429, passing=True, retry_after=held)
        if gate.health.failing:
            gate.health.probe(trio.current_time())
        try:
            await self._turn.open(provider, model)
        except ProviderError as error:
            # A conversation's own `model` may be misspelt, which is no fault of the provider's.
            if error.passing or model == provider.model:
                self._blame(provider, error)
            return error
        return None

    async def _ask(self, provider: Provider) -> bool:
        """Take the step, within the provider's limits. False if the choice is open again."""
        turn, gate, spent = self._turn, self._gates[provider], _NOTHING
        permit = gate.arrive(provider, turn.user, turn.prompt_tokens)
        try:
            if not permit.inside:
                turn.status(f'Waiting {gate.obstacle()} at "{provider.id}"')
                if not await gate.enter(permit):
                    return False
            began = trio.current_time()
            try:
                await turn.step(partial(gate.aside, permit))
            except trio.Cancelled:
                # Turns that time out before its stall timeout would never find a hung provider out.
                silent = not (turn.step_usage.output_tokens or provider.capabilities.agent)
                if silent and trio.current_time() >= began + _SILENCE:
                    self._blame(provider, ProviderError("It said nothing."))
                raise
            finally:
                spent = turn.step_usage
        except ProviderError as error:
            # A refused request says nothing of the provider's health, but a refused key does.
            if error.passing or error.status in (401, 402):
                self._blame(provider, error)
            raise
        finally:
            gate.leave(permit, spent)
        if gate.health.failing:
            log.info("provider is back", provider=provider.id)
        gate.health.succeeded()
        return True

    def _blame(self, provider: Provider, error: ProviderError) -> None:
        gate = self._gates[provider]
        was_failing = gate.health.failing
        gate.failed(error)
        if gate.health.failing and not was_failing:
            log.warning("provider keeps failing", provider=provider.id, status=error.status)

    async def _recover(self, provider: Provider, error: ProviderError) -> Provider:
        """Get ready for the next try and say where it goes, or raise if there is none."""
        turn = self._turn
        if error.overflow and turn.shrink():
            log.info("prompt shortened", provider=provider.id, **turn.ids)
            turn.discard()
            return provider

        # The error's text stays out of the log: a server may quote the prompt in it.
        log.warning("step failed", provider=provider.id, status=error.status, **turn.ids)
        self._failures.append((provider, error))
        tries = sum(failed is provider for failed, _ in self._failures)
        backoff = _BACKOFF * 2 ** (tries - 1) * random.uniform(1, 1.5)
        wait = max(backoff, error.retry_after or 0)
        if not (error.passing and tries < _TRIES and _has_time(wait)):
            self._given_up.append(provider)

        following, _ = self._choose(provider)
        turn.discard()
        if following is provider:
            turn.status(f'"{provider.id}" failed: trying again in {wait:.1f} s')
            await trio.sleep(wait)
        else:
            turn.status(f'"{provider.id}" failed: trying "{following.id}"')
        return following


def _has_time(wait: float) -> bool:
    return wait <= LONGEST_WAIT and trio.current_time() + wait < trio.current_effective_deadline()


def _summary(failures: list[tuple[Provider, ProviderError]]) -> ProviderError:
    """The last error, and with it what each of the other providers last said."""
    last = failures[-1][1]
    latest = {id(provider): (provider, error) for provider, error in failures}
    if len(latest) == 1:
        return last
    reasons = " ".join(f"[{provider.id}] {error}" for provider, error in latest.values())
    return ProviderError(
        f"Every provider failed. {reasons}",
        status=last.status,
        passing=last.passing,
        retry_after=last.retry_after,
        overflow=last.overflow,
    )
