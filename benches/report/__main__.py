"""python -m benches.report run [NAME...] [--device D] [--data DIR], or draw [--check]."""

import argparse
import sys
from pathlib import Path

from benches.report import pages, plan
from benches.report.results import Results

ROOT = Path(__file__).parents[2]


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benches.report")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="measure, store the results, and draw")
    run.add_argument("names", nargs="*", help="only these runs, named as their files in benches/results")
    run.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    run.add_argument("--data", type=Path, help="a folder of the texts that some runs need")
    draw = commands.add_parser("draw", help="draw the docs' tables and charts from the stored results")
    draw.add_argument("--check", action="store_true", help="write nothing, and fail if a page or chart is out of date")
    arguments = parser.parse_args(argv)

    results, check, problems = Results(ROOT / "benches/results"), getattr(arguments, "check", False), []
    try:
        if arguments.command == "run":
            problems = plan.take(results, arguments.names, arguments.device, arguments.data)
        for path in pages.redraw(ROOT, results, write=not check):
            if check:
                problems.append(f"{path.relative_to(ROOT)} differs from the stored results: run `make charts`")
            else:
                print(f"redrew {path.relative_to(ROOT)}", file=sys.stderr)
    except (ValueError, OSError) as error:
        problems.append(str(error))
    except ImportError as error:
        problems.append(f"the results are stored, but drawing them needs {error.name}: install it, and `make charts`")
    for problem in problems:
        print(problem, file=sys.stderr)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
