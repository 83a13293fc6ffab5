"""Prints what each feature costs, as Markdown tables.

    uv run python -m benchmarks.features [CASE ...] [--setups trio SQLite ...] [--scale 1]

The setup "trio" is trio, Chat Completions, the in-process store and plain HTTP. Each of the others
changes one of those. A cell has milliseconds of CPU at a hundredth of the size and at the full
size, and in brackets the second divided by the cost at half the size. "Stall" is the longest pass
of the event loop under trio.

Gemini and Bedrock bring in their clouds' libraries. So they run only in a network namespace with
loopback alone, which the command enters by itself if it can.
"""

import argparse
import cProfile
import os
import pstats
import shutil
import subprocess
import sys

from tests.isolation import is_isolated, isolated

from . import assistants, inputs, oversight, streams, turns
from .case import CASES
from .setups import PROTOCOLS, open_bench
from .tables import begin, milliseconds, row

TABLES = [turns, inputs, streams, assistants, oversight]
INTERFACES = ["trio", "asyncio", "sync", "SQLite"]
WIRES = [*PROTOCOLS, "TLS"]
CLOUDS = ["Gemini", "Bedrock"]
ON_EVERY_WIRE = [
    "turns",
    "window_10_turns",
    "tools_10_turns",
    "steps",
    "image_bytes",
    "deltas_in_one_write",
]


def table(bench, heading, cases, setups, options):
    if not (cases and setups):
        return
    begin(heading, setups + ["Stall"] * ("trio" in setups))
    for case in cases:
        size = max(2, round(case.size * options.scale))
        profile = cProfile.Profile() if options.profile else None
        cells, stalls = [], []
        for setup in setups:
            if case is cases[0] or setup == setups[0]:  # Imports, and fills caches.
                bench.measure(case, max(2, size // 100), setup)
            small = bench.measure(case, max(2, size // 100), setup)
            half = bench.measure(case, size // 2, setup)
            full = bench.measure(case, size, setup, profile)
            costs = f"{milliseconds(small.cpu)} / {milliseconds(full.cpu)}"
            cells.append(f"{costs} ({full.cpu / half.cpu:.1f})")
            stalls += [milliseconds(full.stall)] * (setup == "trio")
        row(case.title.format(size), *cells, *stalls)
        if profile:
            pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(45)


def start_again_in_isolation():
    """Returns only if this system has no way to."""
    env = {"PATH": f"{os.defpath}:/usr/sbin:/sbin"}
    if shutil.which("unshare", path=env["PATH"]) and not subprocess.call(isolated("true"), env=env):
        command = isolated(sys.executable, "-m", __package__, *sys.argv[1:])
        os.execvpe(command[0], command, env)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"beginnings of these: {', '.join(CASES)}")
    parser.add_argument(
        "--setups", nargs="+", choices=INTERFACES + WIRES, default=INTERFACES + WIRES
    )
    parser.add_argument("--postgres", metavar="URL", help="one more setup, on a scratch database")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--profile", action="store_true", help="of the main thread, at full size")
    options = parser.parse_args()

    wires = [setup for setup in WIRES if setup in options.setups]
    if set(CLOUDS) & set(wires) and not is_isolated():
        if not options.postgres:  # It would be out of reach.
            start_again_in_isolation()
        print("Gemini and Bedrock are left out: they need a network namespace.", file=sys.stderr)
        wires = [setup for setup in wires if setup not in CLOUDS]
    setups = [setup for setup in INTERFACES if setup in options.setups]
    setups += ["PostgreSQL"] * bool(options.postgres)
    wanted = [name for name in CASES if name.startswith(tuple(options.cases or [""]))]

    with open_bench(options.postgres) as bench:
        for module in TABLES:
            cases = [
                CASES[name] for name in wanted if CASES[name].play.__module__ == module.__name__
            ]
            table(bench, module.__doc__, cases, setups, options)
        cases = [CASES[name] for name in (wanted if options.cases else ON_EVERY_WIRE)]
        table(bench, "Other protocols, and TLS", cases, wires, options)


if __name__ == "__main__":
    main()
