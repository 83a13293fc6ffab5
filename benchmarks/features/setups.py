"""Playing one case through one interface, protocol and store, and what that costs."""

import asyncio
import gc
import resource
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass

import trio
import trustme

import greenroom
import greenroom.aio
import greenroom.sync
from benchmarks.obedient_server import running
from greenroom import providers

from .calls import blocking

PROTOCOLS = {
    "Anthropic": providers.Anthropic,
    "Responses": providers.OpenAIResponses,
    "Gemini": providers.Gemini,
    "Bedrock": providers.Bedrock,
}


def children_cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class Meter(trio.abc.Instrument):
    def __init__(self, profile):
        self._profile = profile
        self.cpu = self.stall = self._woke = 0

    def before_io_wait(self, timeout):
        self.stall = max(self.stall, time.thread_time() - self._woke)

    def after_io_wait(self, timeout):
        self._woke = time.thread_time()

    @contextmanager
    def running(self):
        gc.collect()
        if under_trio := trio.lowlevel.in_trio_task():
            trio.lowlevel.add_instrument(self)
        if self._profile:
            self._profile.enable()
        self._woke, started = time.thread_time(), time.process_time() + children_cpu()
        yield
        self.cpu = time.process_time() + children_cpu() - started
        if self._profile:
            self._profile.disable()
        if under_trio:
            self.before_io_wait(0)
            trio.lowlevel.remove_instrument(self)


@dataclass(frozen=True)
class Bench:
    plain: str
    secure: str
    authority: str
    folder: str
    postgres: str | None

    def provider(self, setup):
        url = self.secure if setup == "TLS" else self.plain
        cloud = {"api_key": "made-up-key"} if setup in ("Gemini", "Bedrock") else {}
        if setup == "Bedrock":
            cloud["region"] = "eu-west-1"
        protocol = PROTOCOLS.get(setup, providers.OpenAIChat)
        return protocol("main", base_url=url, verify=self.authority, images=True, **cloud)

    def store(self, setup):
        if setup == "SQLite":
            return f"sqlite:///{tempfile.mkdtemp(dir=self.folder)}/chats.db"
        return self.postgres if setup == "PostgreSQL" else None

    def measure(self, case, size, setup, profile=None):
        meter = Meter(profile)

        def opened(interface):
            store = self.store(setup)
            return interface.open_runtime([self.provider(setup)], store=store, **case.runtime)

        async def play(ai):
            halves = case.play(ai, size)
            await anext(halves)
            with meter.running():
                await anext(halves, None)

        async def in_a_loop(interface):
            async with opened(interface) as ai:
                await play(ai)

        if setup == "sync":
            with opened(greenroom.sync) as ai:
                blocking(play(ai))
        elif setup == "asyncio":
            asyncio.run(in_a_loop(greenroom.aio))
        else:
            trio.run(in_a_loop, greenroom)
        return meter


@contextmanager
def open_bench(postgres):
    with tempfile.TemporaryDirectory() as folder:
        authority, ours, theirs = trustme.CA(), f"{folder}/trusted.pem", f"{folder}/server.pem"
        authority.cert_pem.write_to_path(ours)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(theirs)
        with running(theirs) as (plain, secure):
            yield Bench(plain, secure, ours, folder, postgres)
