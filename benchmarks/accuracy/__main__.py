"""The cost model's errors against measurements, each with its bar. REFERENCE is their folder."""

import json
from pathlib import Path

import click

from benchmarks import flags
from benchmarks.accuracy import collectives, gloo_steps, h200_steps, kernels
from benchmarks.tables import markdown

# What each part reads from the reference folder.
NEEDS = {
    "collectives": ("measured/collectives.csv", "paddle/comm_cost.json"),
    "kernels": ("measured/h200_kernels.jsonl",),
    "h200_steps": ("measured/h200_steps.jsonl",),
    "gloo_steps": (),
}


def reason_to_skip(part: str, reference: Path | None) -> str | None:
    for name in NEEDS[part]:
        if reference is None:
            return f"it reads {name} from a reference folder, and none was given"
        if not (reference / name).is_file():
            return f"{reference / name} is absent"
    return None


def run(part: str, reference: Path, quick: bool) -> tuple[list[tuple[str, float, float]], str]:
    """The part's rows, and its listing of single steps if it has one."""
    if part == "h200_steps":
        planned = h200_steps.compare(reference, limit=1 if quick else None)
        return h200_steps.rows(planned), h200_steps.listing(planned)
    if part == "gloo_steps":
        timed = gloo_steps.compare(quick)
        return gloo_steps.rows(timed), gloo_steps.listing(timed)
    return {"collectives": collectives, "kernels": kernels}[part].rows(reference), ""


def percent(share: float) -> str:
    return f"{share:.0e}" if 0 < share < 1e-4 else f"{share:.1%}"


@click.command(help=__doc__)
@click.argument("reference", type=click.Path(path_type=Path), required=False)
@flags.some_of("--parts", NEEDS)
@click.option("--verbose", is_flag=True, help="Also list every step, on standard error under --json.")
@flags.quick
@flags.as_json
def main(reference: Path | None, parts: list[str], verbose: bool, quick: bool, as_json: bool) -> None:
    rows, skipped = [], {}
    for part in parts:
        if reason := reason_to_skip(part, reference):
            skipped[part] = reason
            continue
        found, listing = run(part, reference, quick)
        rows += found
        if verbose and listing:
            click.echo(f"{listing}\n", err=as_json)
    if as_json:
        records = [
            {"against": name, "error": error, "bar": bar, "met": error <= bar} for name, error, bar in rows
        ]
        click.echo(json.dumps({"rows": records, "skipped": skipped}, indent=2))
        return
    click.echo(
        markdown(
            {
                "Against": name,
                "Error": percent(error),
                "Bar": percent(bar),
                "Met": "yes" if error <= bar else "NO",
            }
            for name, error, bar in rows
        )
    )
    for part, reason in skipped.items():
        click.echo(f"\nSkipped {part}: {reason}.")


if __name__ == "__main__":
    main()
