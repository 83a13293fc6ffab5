"""Real processes on one store, with real signals: `benchmarks/cluster*.py`, run small."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import postgres


def benchmark(module, arguments):
    if "--postgres" in arguments:
        postgres.installed()
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments.split()]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stderr == ""
    return json.loads(done.stdout)


def cluster(arguments, module="cluster"):
    return benchmark(module, f"{arguments} --no-freeze")


def test_processes_on_one_file_take_turns_and_lose_nothing_when_killed():
    result = cluster("kills --faults 15 --turns 200 --conversations 20")
    assert (result["violations"], result["accepted"]) == ({}, 200)
    assert result["finished"] > 50 and result["tool_runs"] > 10


def test_nodes_lose_nothing_to_kills_pauses_cuts_and_a_database_crash():
    result = cluster("storm --postgres --faults 6 --turns 200 --conversations 20")
    assert (result["violations"], result["accepted"]) == ({}, 200)


def test_the_checker_notices_when_writes_are_not_fenced():
    result = cluster("kills --break unfenced --faults 0 --turns 400 --conversations 10")
    assert result["violations"].keys() >= {
        "writes by a replaced owner",
        "overlapping turns",
        "accepted messages lost",
        "finished answers lost",
    }


@pytest.mark.parametrize("store", ["", "--postgres"])
def test_a_rolling_restart_drops_nothing(store):
    result = cluster(f"rolling --faults 3 --turns 150 {store}")
    assert (result["violations"], result["finished"]) == ({}, 150)


def test_another_process_stops_a_turn_and_goes_on_after_its_owner_is_killed():
    assert cluster("takeover --rounds 1").keys() == {"stop", "kill"}


@pytest.mark.parametrize("run", ["kills", "storm --postgres"])
def test_an_assistant_answers_and_delivers_every_turn_with_no_code_to_resume_it(run):
    for _ in range(5):  # Until a fault has struck a delivery, which is a matter of chance.
        result = cluster(f"{run} --faults 4 --turns 60 --conversations 10", "cluster_assistant")
        assert (result["violations"], result["accepted"]) == ({}, 60)
        if result["deliveries_called_again"]:
            break
    assert result["deliveries_called_again"] and result["tool_runs"]


@pytest.mark.parametrize(
    ("breaks", "noticed"),
    [
        ("recovery --conversations 1000 --faults 2 --turns 40", ["accepted turns unanswered"]),
        ("deliveries --conversations 5 --faults 0 --turns 20", ["deliveries never completed"]),
        (
            "senders progress order saved --conversations 10 --faults 8 --turns 100",
            [
                "turns with another's deps",
                "tools run twice",
                "deliveries out of order",
                "saved data lost",
            ],
        ),
    ],
)
def test_the_checker_notices_each_broken_promise_of_an_assistant(breaks, noticed):
    unnoticed = set(noticed)
    for _ in range(6):  # A break shows only if a kill strikes at the right moment.
        result = cluster(f"kills --patience 2 --break {breaks}", "cluster_assistant")
        if not (unnoticed := unnoticed - result["violations"].keys()):
            break
    assert not unnoticed


def test_a_new_process_carries_on_what_the_old_one_left():
    result = cluster("deploy --rounds 1 --turns 5", "cluster_recovery")
    assert (result.keys(), result["violations"]) == ({"SIGTERM", "SIGKILL", "violations"}, {})


def test_a_turn_that_kills_its_process_fails_after_three_tries_and_harms_no_other():
    result = cluster("poison --rounds 1 --turns 6 --speed 8", "cluster_recovery")
    assert (result["violations"], result["tool"]["deaths"], result["harmless"]) == ({}, 4, 6)


def test_each_timer_makes_one_turn_through_kills_and_a_spell_with_no_process():
    sizes = "--turns 100 --conversations 30 --faults 4 --seconds 1"
    result = cluster(f"kills {sizes}", "cluster_timers")
    assert (result["violations"], result["answered"] > 90) == ({}, True)


def test_the_ledger_has_each_request_once_through_kills():
    result = cluster("kills --faults 4 --turns 60 --conversations 10", "cluster_money")
    assert (result["violations"], result["estimates"] >= result["cut_off"]) == ({}, True)


def test_a_crowd_on_three_processes_keeps_to_a_budget():
    result = cluster("budget --postgres --turns 70", "cluster_money")
    assert (result["violations"], result["billed"]) == ({}, "4.50")
