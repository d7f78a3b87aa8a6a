"""Train every causal language model of transformers, at toy size, under three layouts, and tabulate the verdicts.

    python -m benchmarks.architectures RESULTS [FAMILY ...] [--again VERDICT ...] [--table docs/architectures.md]
    python -m benchmarks.architectures RESULTS --experts [--table docs/experts.md]

With --experts, the mixtures of experts take three steps under the layouts of expert parallelism instead.
Each verdict is appended to RESULTS as a line of JSON, and a later run skips what is there. The status is 1 if any
architecture was wrong, unsplit, hung or crashed.
"""

import json
import logging
import os
import re
import sys
import warnings
from argparse import ArgumentParser
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import transformers

from tests.support import ranks
from tests.support.architectures import EXPERT_LAYOUTS, FAMILIES, LAYOUTS, OPTIONS, expert_families, ranks_for, trial

PER_LAUNCH = 60
GOOD = ("exact", "barely split", "refused", "no toy")
MARK = "<!-- Written by benchmarks/architectures.py from here on. -->"


def read(results):
    lines = results.read_text().splitlines() if results.exists() else []
    return {(family, layout): (verdict, detail) for family, layout, verdict, detail in map(json.loads, lines)}


def record(results, *entry):
    with results.open("a") as stream:
        print(json.dumps(entry), file=stream)


def work(results, cases):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for case in cases:
        first = os.environ["RANK"] == "0"
        if first:  # stands if the ranks never get further
            record(results, *case, "hung or died", "")
        verdict, detail = trial(*case)
        if first:
            record(results, *case, verdict, detail)
        if verdict == "crashed":  # the ranks may be out of step
            return


def sweep(results, cases):
    while cases:
        written = results.stat().st_size if results.exists() else 0
        size = ranks_for(cases[0][1])
        ranks.launch(size, work, results, [c for c in cases if ranks_for(c[1]) == size][:PER_LAUNCH], timeout=1800)
        done = {tuple(json.loads(line)[:2]) for line in results.read_bytes()[written:].splitlines()}
        assert done, "the ranks did not start"
        cases = [case for case in cases if case not in done]


def cell(verdict, detail):
    if verdict != "refused":
        return verdict
    reasons = {
        "more than one stack": "several stacks",
        "has none": "no attention",
        "split nothing": "nothing to split",
        "does not divide": "sizes",
        "is not exact": "by `verify`",
    }
    return next((f"refused ({reason})" for words, reason in reasons.items() if words in detail), verdict)


def table(found, families, layouts):
    built = [family for family in families if found[family, layouts[0]][0] != "no toy"]
    counts = [Counter(found[family, layout][0] for family in built) for layout in layouts]
    head = ["| {} | " + " | ".join(layouts) + " |", "|---" * (len(layouts) + 1) + "|"]
    lines = [MARK, "", f"With transformers {transformers.__version__}, {len(built)} architectures:", ""]
    lines += [head[0].format("verdict"), head[1]]
    lines += [f"| {verdict} | {' | '.join(str(c[verdict]) for c in counts)} |" for verdict in GOOD[:-1]]
    others = (sum(number for verdict, number in c.items() if verdict not in GOOD) for c in counts)
    lines += [f"| wrong, unsplit, hung or crashed | {' | '.join(map(str, others))} |", ""]
    lines += [head[0].format("`model_type`"), head[1]]
    lines += [f"| `{family}` | {' | '.join(cell(*found[family, lay]) for lay in layouts)} |" for family in built]
    missing = ", ".join(f"`{family}`" for family in families if family not in built)
    return "\n".join([*lines, "", f"Not tried, for want of a toy model that trains on text alone: {missing}.", ""])


def main():
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--experts", action="store_true")
    parser.add_argument("--layouts", nargs="+", choices=OPTIONS)
    parser.add_argument("--again", nargs="+", default=[], metavar="VERDICT", help="repeat the cases that ended so")
    parser.add_argument("--jobs", type=int, default=1, help="groups of ranks that work at once")
    parser.add_argument("--table", type=Path, help="the page whose tables to rewrite")
    arguments = parser.parse_args()
    families, layouts = (expert_families(), list(EXPERT_LAYOUTS)) if arguments.experts else (FAMILIES, list(LAYOUTS))
    arguments.families, arguments.layouts = arguments.families or families, arguments.layouts or layouts

    results, cases = arguments.results.resolve(), [(f, lay) for f in arguments.families for lay in arguments.layouts]
    known = read(results)
    open_cases = [case for case in cases if case not in known or known[case][0] in arguments.again]
    with ThreadPoolExecutor(jobs := arguments.jobs) as pool:
        list(pool.map(partial(sweep, results), (open_cases[job::jobs] for job in range(jobs))))
    found = read(results)
    for layout in arguments.layouts:
        print(f"{layout}: {dict(Counter(found[family, layout][0] for family in arguments.families))}")
    for case in (bad := [case for case in cases if found[case][0] not in GOOD]):
        print(*case, *found[case], sep="\t")
    if arguments.table:
        arguments.table.write_text(
            re.split(re.escape(MARK), arguments.table.read_text())[0] + table(found, families, layouts)
        )
    return int(bool(bad))


if __name__ == "__main__":
    sys.exit(main())
