"""The side-by-side benchmark, without the peers, which need an environment of their own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import model_server
from benchmarks.compare import ours
from benchmarks.compare.ladder import RUNGS, climb
from benchmarks.compare.load import Setting, WrongAnswerError, cost
from benchmarks.compare.report import report
from benchmarks.compare.results import Results
from tests import needs

ROOT = Path(__file__).parent.parent


@pytest.fixture
def compare(tmp_path):
    needs.program("unshare"), needs.program("ip")

    def compare(options):
        path = tmp_path / "results.json"
        small = f"--streams=4 --deltas=10 --interval=0.002 --repeats=1 {options}".split()
        command = [sys.executable, "-m", "benchmarks.compare", f"--results={path}", *small]
        table = subprocess.check_output(command, cwd=ROOT, text=True)
        return table, json.loads(path.read_text())

    return compare


def test_greenroom_and_the_bare_loops_answer_rightly_in_every_protocol(compare):
    systems = "greenroom responses anthropic updates bare bare-trio"
    table, cells = compare(f"--systems {systems} --workloads tool")
    assert [run["turns"] for runs in cells.values() for run in runs] == [8] * 6
    assert "| Bare socket loop |" in table


def test_a_cell_that_runs_again_replaces_its_own_results_alone(compare):
    _, first = compare("--systems bare greenroom --workloads burst")
    table, second = compare("--systems bare --workloads burst --timeout=0.001")
    assert second["greenroom burst"] == first["greenroom burst"]
    assert len(second["bare burst"]) == 1
    assert "| Bare socket loop |  |  | no result in 0.001 s |" in table


def test_deltas_and_stops_are_timed(compare):
    _, cells = compare("--systems greenroom --workloads latency")
    [run] = cells["greenroom latency"]
    assert all(run[f"{name}_p99_ms"] > 0 for name in ("delta", "ended", "closed"))


def test_a_peer_does_not_start_outside_isolation():
    command = [sys.executable, "-m", "benchmarks.compare.cell", "agno", "burst"]
    done = subprocess.run(command, cwd=ROOT, env={"HOME": "/"}, capture_output=True, text=True)
    assert "only in isolation" in done.stderr


@pytest.mark.parametrize("fault", ["no history", "another's history", "a lost delta"])
async def test_a_wrong_answer_is_caught(fault):
    async def faulty(id, text, read):
        pieces = []
        id = {"no history": text, "another's history": "shared"}.get(fault, id)
        await turn(id, text, pieces.append)
        whole = "".join(pieces)
        read(whole.replace(" w5", "") if fault == "a lost delta" else whole)

    with model_server.running(deltas=10) as url:
        setting = Setting(url, "burst", [], "", None, "trio", 1, turns=2, spread_s=0, deltas=10)
        async with ours.in_loop(setting) as turn:
            with pytest.raises((WrongAnswerError, ExceptionGroup)) as caught:
                await cost(setting, faulty)
    assert caught.type is WrongAnswerError or caught.group_contains(WrongAnswerError)


@settings(derandomize=True)
@given(st.integers(0, 12_000), st.integers(0, 12_000))
def test_the_ladder_finds_the_limit_from_any_guess(limit, guess):
    below = max((rung for rung in RUNGS if rung <= limit), default=0)
    above = min((rung for rung in RUNGS if rung > limit), default=None)
    assert climb(lambda streams: streams <= limit, guess) == (below, above)


def test_ratios_are_of_medians_and_against_the_best_framework(tmp_path):
    results = Results(tmp_path / "results.json")
    figures = {"greenroom": [1, 2, 9], "agno": [30], "langgraph": [18], "openai": [3]}
    for system, values in figures.items():
        results.keep(system, "burst", [{"cpu_ms": float(v), "conditions": ""} for v in values])
        results.keep(system, "held", [{"held": 3600 // v, "conditions": ""} for v in values])
    text = report(results)
    assert "| 2.00 (1.00 to 9.00) |" in text
    assert "| 9.00 times less than LangGraph | **no** |" in text
    assert "| 9.00 times LangGraph's | yes |" in text
