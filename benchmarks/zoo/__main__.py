"""Verifies each model of the zoo against one device: op by op, on the CUDA rig, and captured.

python -m benchmarks.zoo [MODEL ...] [--plans eager-fsdp,rig-tp,pp,...] [--jobs N] [--write]

A model is a name from the table, or `task:model_type` for another architecture, as in `decoder:olmo`.
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
import sys

from benchmarks.zoo import table
from benchmarks.zoo.catalogue import TASK_OF, is_installed
from benchmarks.zoo.on_rig import rig_trials
from benchmarks.zoo.shrinking import TASKS
from benchmarks.zoo.trials import PLANS, try_model


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", help="all of them, if none is given")
    parser.add_argument("--plans", default=",".join(PLANS), type=lambda text: text.split(","))
    parser.add_argument("--jobs", default=1, type=int, help="processes for the trials in the simulator")
    parser.add_argument("--write", action="store_true", help=f"put the results into docs/{table.PAGE.name}")
    options = parser.parse_args()
    for name in options.models:
        if name not in TASK_OF and name.partition(":")[0] not in TASKS:
            parser.error(f"{name} is not in the zoo. Write task:{name}, with a task of {', '.join(TASKS)}.")
    if not set(options.plans) <= PLANS.keys():
        parser.error(f"The plans are {', '.join(PLANS)}.")
    return options


def main():
    options = arguments()
    wanted, rows, has_fault = options.models or list(TASK_OF), [], False
    names = list(filter(is_installed, wanted))
    if skipped := [name for name in wanted if name not in names]:
        print(f"Skipped, since the zoo extra is not installed: {', '.join(skipped)}", file=sys.stderr)
    with (
        concurrent.futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool,
        rig_trials() as try_on_rig,
    ):
        for name, trials in zip(names, pool.map(functools.partial(try_model, plans=options.plans), names)):
            trials |= try_on_rig(name, options.plans)
            has_fault |= any(trial.is_fault for trial in trials.values())
            rows.append(table.row(name, trials))
            print(*rows[-1].values(), sep=" | ", file=sys.stderr, flush=True)
            if options.write:  # After each model, so that a run that is cut short is not lost.
                table.PAGE.write_text(table.update(table.PAGE.read_text(), rows[-1:]))
    print(table.text_of(rows))
    return int(has_fault)


if __name__ == "__main__":
    sys.exit(main())
