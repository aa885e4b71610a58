"""Verifies each model of the zoo against one device, under four kinds of plan.

python -m benchmarks.zoo [MODEL ...] [--plans fsdp,tp,pp,searched] [--jobs N] [--write]

A model is a name from the table, or `task:model_type` for another architecture, as in `decoder:olmo`.
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
import re
import sys
from pathlib import Path

from benchmarks.tables import markdown
from benchmarks.zoo.catalogue import TASK_OF
from benchmarks.zoo.shrinking import TASKS
from benchmarks.zoo.trials import PLANS, row, summary, try_model

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
_TABLE = re.compile(r"(?<=<!-- zoo -->\n).*(?=<!-- end of zoo -->)", re.DOTALL)


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", help="all of them, if none is given")
    parser.add_argument("--plans", default=",".join(PLANS), type=lambda text: text.split(","))
    parser.add_argument("--jobs", default=1, type=int, help="processes")
    parser.add_argument("--write", action="store_true", help=f"put the whole table into docs/{PAGE.name}")
    options = parser.parse_args()
    for name in options.models:
        if name not in TASK_OF and name.partition(":")[0] not in TASKS:
            parser.error(f"{name} is not in the zoo. Write task:{name}, with a task of {', '.join(TASKS)}.")
    if not set(options.plans) <= PLANS.keys():
        parser.error(f"The plans are {', '.join(PLANS)}.")
    if options.write and (options.models or options.plans != list(PLANS)):
        parser.error("--write takes every model and every plan.")
    return options


def main():
    options = arguments()
    names, results = options.models or list(TASK_OF), {}
    with concurrent.futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for name, trials in zip(names, pool.map(functools.partial(try_model, plans=options.plans), names)):
            results[name] = trials
            print(*row(name, trials).values(), sep=" | ", file=sys.stderr, flush=True)
    text = f"{summary(results)}\n\n{markdown(row(name, trials) for name, trials in results.items())}\n"
    print(text)
    if options.write:
        PAGE.write_text(_TABLE.sub(lambda _: text, PAGE.read_text()))
    return int(any(trial.is_fault for trials in results.values() for trial in trials.values()))


if __name__ == "__main__":
    sys.exit(main())
