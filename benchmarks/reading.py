"""The peak memory and the time that `meshwright train` takes to prepare its data, by format and size.

    python -m benchmarks.reading

Each case runs in a new process, which reads and checks every record, and then tokenises and reads back the
batches of a short run. The peak is the growth of the kernel's high-water mark of resident memory, after the
imports. It needs Linux, and three times the largest size in the temporary folder.
"""

import concurrent.futures
import csv
import gzip
import itertools
import json
import multiprocessing
import random
import re
import tempfile
import time
from pathlib import Path

import click
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.tables import markdown

FORMATS = "jsonl", "jsonl.gz", "json", "csv", "parquet", "txt"
RECORD_BYTES, STEPS, BATCH, LENGTH = 2000, 100, 8, 1024


def texts(megabytes):
    """Distinct stretches of random words."""
    generator = random.Random(0)
    words = ["".join(generator.choices("etaoinshrdlu", k=generator.randint(1, 9))) for _ in range(50_000)]
    prose = " ".join(generator.choices(words, k=10**6))
    for number in range(megabytes * 10**6 // RECORD_BYTES):
        start = generator.randrange(len(prose) - RECORD_BYTES)
        yield f"{number} {prose[start : start + RECORD_BYTES]}"[:RECORD_BYTES]


def write(path, kind, megabytes):
    if kind == "parquet":  # In one row group, which is the hardest to stream.
        column = pa.array(texts(megabytes), pa.large_string())
        pq.write_table(pa.table({"text": column}), path, row_group_size=len(column))
        return
    with gzip.open(path, "wt", compresslevel=1) if kind.endswith(".gz") else path.open("w") as stream:
        records = (json.dumps({"text": text}) for text in texts(megabytes))
        if kind == "csv":
            csv.writer(stream).writerows(itertools.chain([("id", "text")], enumerate(texts(megabytes))))
        elif kind == "json":  # On one line, as `json.dump` writes it.
            stream.writelines(("," if number else "[") + record for number, record in enumerate(records))
            stream.write("]")
        else:
            stream.writelines(line + "\n" for line in (texts(megabytes) if kind == "txt" else records))


def peak():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(path):
    """Returns the growth of the peak, and the CPU seconds."""
    from meshwright.cli import hub
    from meshwright.cli.corpus import Reading
    from meshwright.cli.training_data import DataRequest
    from meshwright.data.corpus.libraries import datasets

    datasets()
    request = DataRequest(
        (str(path),), (), Reading(), hub.byte_tokenizer(), 256, False, BATCH, LENGTH, True, STEPS, 0
    )
    before, start = peak(), time.process_time()
    rows = request.prepare(path.parent).rows
    with rows.open():
        assert sum(map(len, itertools.islice(rows.batches(BATCH, 0), STEPS))) == STEPS * BATCH
    return peak() - before, time.process_time() - start


def in_new_process(function, *args):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


@click.command()
@click.option("--megabytes", type=int, multiple=True, default=(200, 2000), help="Of text. May be repeated.")
@click.option("--format", "kinds", type=click.Choice(FORMATS), multiple=True, default=FORMATS)
def main(megabytes, kinds):
    rows = []
    for kind in kinds:
        rows.append({"Format": kind})
        for size in megabytes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"data.{kind}")
                in_new_process(write, path, kind, size)
                grown, seconds = in_new_process(measure, path)
            rows[-1][f"{size:,} MB"] = f"{grown / 2**20:.0f} MiB, {seconds:.0f} s"
    click.echo(markdown(rows))


if __name__ == "__main__":
    main()
