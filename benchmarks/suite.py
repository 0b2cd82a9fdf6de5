"""Time every feature beside its peers, and write one table and one plot. See docs/benchmarks.md."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks import summary
from benchmarks.contenders import CONTENDERS
from benchmarks.gsm8k import GROUPS, TRAIN
from benchmarks.rows import ROWS, Materials
from benchmarks.runner import machine, positive

_FORMAT_VERSION = 1


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suite", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: all of {', '.join(ROWS)}")
    parser.add_argument("--data", type=Path, required=True, help=f"a folder with {TRAIN} and {GROUPS}")
    parser.add_argument("--output", type=Path, default=Path("output/suite"), help="default: %(default)s")
    parser.add_argument("--steps", type=positive, default=2, help="timed steps; sft has twice as many (default: 2)")
    parser.add_argument("--only", nargs="+", choices=[*CONTENDERS, "transformers", "copy-limit"], metavar="CONTENDER")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"Unknown row {unknown[0]!r}. Choose from {', '.join(ROWS)}.")
    if missing := [name for name in (TRAIN, GROUPS) if not (arguments.data / name).is_file()]:
        parser.error(f"{arguments.data} has no {missing[0]}.")

    file = arguments.output / "results.json"
    setup = {"format_version": _FORMAT_VERSION, **machine(), "steps": arguments.steps}
    report = json.loads(file.read_bytes()) if file.exists() else {**setup, "rows": {}}
    if other := [key for key, value in setup.items() if report.get(key) != value]:
        parser.error(f"{file} was measured with other {other[0]}. Choose another --output.")
    arguments.output.mkdir(parents=True, exist_ok=True)

    def is_wanted(contender: str) -> bool:
        return contender in (arguments.only or [contender])

    try:
        with tempfile.TemporaryDirectory() as scratch:
            materials = Materials(arguments.data.resolve(), Path(scratch), arguments.steps)
            for name in arguments.rows or ROWS:
                for contender, result in ROWS[name].run(name, materials, is_wanted):
                    report["rows"].setdefault(name, {})[contender] = result
                    file.write_text(json.dumps(report, indent=2) + "\n")
    finally:  # An interrupted run still shows what it has.
        title, table = f"{report['hardware']}, {report['dtype']}", summary.table(report["rows"])
        print(title, table, sep="\n\n")
        (arguments.output / "table.md").write_text(table + "\n")
        summary.plot(report["rows"], title, arguments.output / "performance.png")
    results = [(f"{name} on {row}", result) for row, own in report["rows"].items() for name, result in own.items()]
    sys.exit("\n".join(f"{who} failed with {result['error']}" for who, result in results if "error" in result) or 0)


if __name__ == "__main__":
    main()
