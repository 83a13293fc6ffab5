"""The benchmarks of costs, run small. Each checks its own answers."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import commands, soak
from benchmarks.features import __main__ as features
from tests import needs

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")


def printed(script, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{script}", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


def tabled(script, *arguments):
    """The rows of the Markdown tables that it prints, without their heads."""
    lines = printed(script, *arguments)
    return [line[2:-2].split(" | ") for line in lines if re.match(r"\| \S", line)]


def test_every_feature_is_timed():
    rows = tabled("features", "--scale", "0.001", "--setups", "trio")
    assert len(rows) == len(features.CASES)


def test_an_assistants_prompts_repeat_their_prefix_with_a_briefing_too():
    _, *rows = printed("prompt_cache", "--briefings", "0", "400")
    sliding, *summarised = [float(row.split()[2].rstrip("%")) for row in rows]
    assert sliding < 88 <= min(summarised)


def test_a_long_conversation_loses_no_message():
    assert printed("long_conversation", "--turns", "100")[0].startswith("100 turns")


@linux_only
def test_opening_the_page_is_timed():
    needs.program("chromium")
    [line] = printed("page", "--conversations=40", "--turns=20", "--repeats=1")
    assert json.loads(line).keys() >= {"list_ms", "chat_ms"}


@linux_only
def test_every_setup_is_timed():
    needs.program("unshare"), needs.program("ip")
    rows = tabled("features", "steps", "image_bytes", "--scale", "0.001")
    timed = [sum("(" in cell for cell in row) for row in rows]
    assert timed == [len(features.INTERFACES)] * 2 + [len(features.WIRES)] * 2


@linux_only
def test_the_command_and_its_server_are_timed():
    cases = "start", "chat_deltas_on", "serve_steps", "serve_transcript"
    rows = tabled("commands", *cases, "--scale=0.01", "--repeats=1")
    assert len(rows) == len(commands.STARTS) + 3


@linux_only
def test_a_short_soak_ends_every_scene_rightly_and_leaves_nothing_behind():
    *samples, verdict = map(json.loads, printed("soak", "--seconds", "3", "--users", "20"))
    assert len(samples) == soak.SAMPLES
    assert set(verdict["played"]) == {scene.__name__ for scene in soak.SCENES}
    assert verdict["flat"] is None


@pytest.mark.parametrize("leaking", soak.SLACK)
def test_the_soak_tells_a_leak_from_warming_up(leaking):
    flat = [dict.fromkeys(soak.SLACK, min(tick, 5) * 20) for tick in range(40)]
    step = (soak.SLACK[leaking] + 100 * soak.SHARE[leaking]) / 10
    rising = [{**each, leaking: each[leaking] + tick * step} for tick, each in enumerate(flat)]
    assert soak.growth(flat) == []
    assert [fault.split()[0] for fault in soak.growth(rising)] == [leaking]


@linux_only
def test_a_burst_of_timers_is_timed():
    [result] = map(json.loads, printed("timers", "burst", "--timers", "20", "--latency", "0"))
    assert result["live_turns"] > 0


@linux_only
def test_idle_photos_are_weighed():
    [row] = printed("overload", "photos", "--count", "2")
    assert row.startswith("2 conversations, 2 in memory")


def test_a_search_is_timed_on_each_store_and_script():
    assert len(printed("search", "--messages", "200", "--conversations", "2")) == 4
