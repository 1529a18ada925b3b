"""The command line: run the chosen measures and print one table."""

import argparse
import json
import signal
import sys
import time
from pathlib import Path

from benchmarks import hardware, report
from benchmarks.measures import MEASURES
from benchmarks.processes import BenchmarkError


def parse_arguments() -> argparse.Namespace:
    summaries = (
        f"  {name:<15}{(measure.__doc__ or '').partition(chr(10))[0]}"
        for name, measure in MEASURES.items()
    )
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Run Shoal and its peers on the same work, interleaved.",
        epilog="measures:\n" + "\n".join(summaries),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="measures to run (default: all)")
    parser.add_argument("--repeats", type=int, default=5, help="samples per figure (default: 5)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample here")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in MEASURES]:
        parser.error(f"no measure named {', '.join(unknown)}; choose from {', '.join(MEASURES)}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    return arguments


def main() -> int:
    """Return 1 if a measure could not run. A missed target is a result, not an error."""
    arguments = parse_arguments()
    # Unwind as on Ctrl-C, so that the running jobs are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results: dict[str, list[report.Row]] = {}
    failures: dict[str, str] = {}
    for name in dict.fromkeys(arguments.names or MEASURES):
        started = time.monotonic()
        try:
            results[name] = list(MEASURES[name](arguments.repeats))
        except BenchmarkError as error:
            failures[name] = str(error)
            print(f"{name} failed: {error}", file=sys.stderr)
        except KeyboardInterrupt:
            failures[name] = "interrupted"
            break
        print(f"{name}: {time.monotonic() - started:.0f} s", file=sys.stderr)

    machine = hardware.describe()
    print(report.table(row for rows in results.values() for row in rows))
    print(f"\nMedian (min-max) of {arguments.repeats}; each ratio is taken within one repeat.")
    print(f"\nHardware: {machine}")
    if failures:
        print(f"\nNot measured: {', '.join(failures)}")
    if arguments.json:
        document = {
            "hardware": machine,
            "repeats": arguments.repeats,
            "measures": {name: [row.as_json() for row in rows] for name, rows in results.items()},
            "failures": failures,
        }
        arguments.json.write_text(json.dumps(document, indent=2) + "\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
