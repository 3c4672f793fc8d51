"""The `xipc` command."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console, Group

import xipc
from xipc.cli import bench, demo, doctor, keep, ls, serve, top
from xipc.cli.checkpoint import CheckpointError
from xipc.cli.doctor import report
from xipc.cli.partner import PartnerError
from xipc.cli.survey import survey
from xipc.sharing.protocol.names import check_name

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

BackendOption = Annotated[str, typer.Option(help="The backend to use.")]
DeviceOption = Annotated[int, typer.Option(min=0, help="The GPU's index.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"xipc {xipc.__version__}")
        raise typer.Exit


@app.callback()
def _describe(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Share GPU memory and signals between processes."""


@app.command("doctor")
def _doctor(
    backend: Annotated[str | None, typer.Option(help="Try only this backend.")] = None,
    device: DeviceOption = 0,
    as_json: JsonOption = False,
    file: Annotated[
        Path | None,
        typer.Option(
            "--report",
            dir_okay=False,
            help="Also run the contract and the quick benchmark, and write all that to this file, "
            "for a bug report.",
        ),
    ] = None,
) -> None:
    """Try each backend with two real processes, and name the settings that break sharing."""
    named, progress = None if backend == "auto" else backend, Console(stderr=True)
    if file is not None and device:
        raise typer.BadParameter(
            "a report is of device 0; choose that with CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES",
            param_hint="--device",
        )
    whole = None if file is None else report.write(file, named, progress)
    found = doctor.examine(named, device, progress) if whole is None else whole["doctor"]
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        Console().print(Group(*doctor.show(found)))
    if file is not None and whole is not None:
        (progress if as_json else Console()).print(Group(*report.show(whole, file)))
    raise typer.Exit(0 if (whole or found)["ok"] else 1)


@app.command("ls")
def _ls(as_json: JsonOption = False) -> None:
    """Show what is shared right now, by whom, how large it is, and who holds it."""
    found = survey()
    if as_json:
        print(json.dumps(ls.as_json(found), indent=2))
    else:
        Console().print(ls.show(found))


@app.command("top")
def _top(
    interval: Annotated[
        float, typer.Option(min=0.05, max=3600, help="Seconds between updates.")
    ] = 1.0,
    updates: Annotated[int | None, typer.Option(min=1, help="Stop after this many.")] = None,
) -> None:
    """Watch channels, publishers and queues, with their rates, until Ctrl-C."""
    with suppress(KeyboardInterrupt):
        top.run(Console(), interval, updates)


@app.command("metrics")
def _metrics(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 9472,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Whoever reaches it can read the names.")
    ] = "127.0.0.1",
) -> None:
    """Serve the figures of `xipc top` to Prometheus, until stopped."""
    from xipc.cli import metrics  # no other command needs prometheus_client, or waits for it

    metrics.run(host, port)


@app.command("serve")
def _serve(
    path: Annotated[str, typer.Argument(help="A safetensors file, a model's folder, or a hub id.")],
    name: Annotated[str, typer.Option(help="The name that workers attach to.")],
    backend: BackendOption = "auto",
    device: DeviceOption = 0,
    revision: Annotated[
        str | None, typer.Option(help="A hub model's branch, tag or commit.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="Cast ordinary weights to float32, bfloat16 or float16.")
    ] = None,
) -> None:
    """Load a model into shared, read-only memory once, and hold it until stopped."""
    try:
        check_name(name)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--name") from None
    if dtype not in (None, *serve.DTYPES):
        raise typer.BadParameter(
            f"it must be one of {', '.join(serve.DTYPES)}", param_hint="--dtype"
        )
    with xipc.open(backend, device) as dev:
        serve.run(dev, path, name, revision, dtype)


@app.command("keep")
def _keep(
    patterns: Annotated[list[str], typer.Argument(help="Names, in which * stands for anything.")],
) -> None:
    """Hold each export that matches, and offer it when its holder goes, until stopped."""
    keep.run(patterns)


@app.command("demo")
def _demo(
    backend: BackendOption = "auto",
    turns: Annotated[
        int, typer.Option(min=1, max=1_000_000, help="Turns for each process.")
    ] = 1000,
) -> None:
    """Let two processes take turns on one tensor, ordered only by a signal."""
    with xipc.open(backend) as dev:
        if not demo.run(dev, turns):
            raise typer.Exit(1)


@app.command("bench")
def _bench(
    backend: BackendOption = "auto",
    only: Annotated[
        list[str] | None, typer.Option(help=f"Run only these: {', '.join(bench.CASES)}.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Small sizes and few repeats.")] = False,
    as_json: JsonOption = False,
    svg: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also draw a chart, to this file.")
    ] = None,
) -> None:
    """Time xipc beside what it replaces, in one run."""
    if unknown := set(only or ()) - set(bench.CASES):
        raise typer.BadParameter(f"{min(unknown)!r} is not one of {', '.join(bench.CASES)}")
    with xipc.open(backend) as dev:
        bench.run(dev, only or bench.USUAL, quick, as_json, svg)


def main() -> None:
    try:
        try:
            app(prog_name="xipc")
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # as in `xipc demo | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (xipc.XipcError, PartnerError, CheckpointError, OSError) as error:
        sys.exit(f"xipc: {error}")
