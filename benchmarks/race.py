"""Races Tierline against other CPU engines: python -m benchmarks.race"""

import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import click

from benchmarks.ceiling import Limits, least_seconds, measure_limits
from benchmarks.peers.environment import peers_option
from benchmarks.peers.libraries import CTranslate2, OpenVino, Transformers, random_checkpoint
from benchmarks.peers.llama_cpp import IkLlamaCpp, LlamaCpp
from benchmarks.race_report import OURS, Cell, publish
from benchmarks.workloads import (
    BATCH,
    DEEP,
    DEFAULT_MODEL,
    GGUF_WIDTHS,
    LARGE_MODEL,
    MIDDLE_MODEL,
    ODD,
    SHAPES,
    SHORTER_WORKLOADS,
    UNEVEN,
    WIDTHS,
    WORKLOADS,
    Checkpoint,
    Entrant,
    Workload,
    config_of_shape,
    default_threads,
    run_tierline,
    width_flags,
)
from tierline import machine
from tierline.config.settings import Settings
from tierline.model.families import spec_from_config
from tierline.model.spec import ModelSpec
from tierline.runtime import Model

# A peer that is slower than this share of the fastest peer in the first round runs no other.
_CONTENDING = 0.75
_BY_NAME = {workload.name: workload for workload in (*WORKLOADS, DEEP, ODD, UNEVEN)}


@dataclass(frozen=True)
class Heat:
    model: str
    workloads: Sequence[Workload] = WORKLOADS
    widths: Sequence[str] = WIDTHS
    peers: Sequence[Any] = (LlamaCpp, OpenVino, CTranslate2, Transformers)

    def named(self, name: str) -> Workload:
        return next((each for each in self.workloads if each.name == name), _BY_NAME[name])


PROGRAMME = {
    heat.model: heat
    for heat in (
        Heat(DEFAULT_MODEL, list(_BY_NAME.values())),
        Heat(
            LARGE_MODEL, SHORTER_WORKLOADS, WIDTHS + GGUF_WIDTHS, (LlamaCpp, OpenVino, Transformers)
        ),
        Heat(MIDDLE_MODEL),
        *(Heat(shape, SHORTER_WORKLOADS[::2], WIDTHS[:2], (LlamaCpp,)) for shape in SHAPES),
        Heat("ibm-granite/granite-3.1-1b-a400m-instruct", (BATCH,), ("int8",), (LlamaCpp,)),
    )
}


def _heat(model: str) -> Heat:
    return PROGRAMME.get(model, Heat(model))


def _ours(model: Path, threads: int, *others: str) -> list[Entrant]:
    def seconds(precision: str, workload: Workload) -> float:
        flags = "--backend=native", f"--num_threads={threads}", f"--compute_precision={precision}"
        report = run_tierline(str(model), workload, *flags, *others)
        return float(report["performance"]["total_latency_ms"]) / 1000

    return [Entrant(engine, partial(seconds, precision)) for engine, precision in OURS.items()]


def _in_turn(entrants: list[Entrant], workload: Workload, rounds: int) -> list[dict[str, Any]]:
    rates: dict[Entrant, list[float]] = {entrant: [] for entrant in entrants}
    for _ in range(rounds):
        for entrant in entrants:
            rates[entrant].append(rate := round(workload.rate(entrant.seconds(workload)), 2))
            print(workload.name, entrant.engine, entrant.mode, rate, file=sys.stderr)
        floor = _CONTENDING * max(rates[e][0] for e in entrants if e.engine not in OURS)
        entrants = [e for e in entrants if e.engine in OURS or rates[e][0] >= floor]
    return [
        {"engine": e.engine, "mode": e.mode, "rates": measured} for e, measured in rates.items()
    ]


def _fit_for(entrants: list[Entrant], workload: Workload, scouted: Cell | None) -> list[Entrant]:
    """Leaves out the modes of an engine that trailed its best one on the small model."""
    if len(set(workload.lengths)) > 1:
        entrants = [entrant for entrant in entrants if entrant.engine != IkLlamaCpp.name]
    earlier = scouted["entrants"] if scouted else []
    trailing = {
        (slow["engine"], slow["mode"])
        for slow, fast in product(earlier, repeat=2)
        if slow["engine"] == fast["engine"]
        and max(slow["rates"]) < _CONTENDING * max(fast["rates"])
    }
    return [entrant for entrant in entrants if (entrant.engine, entrant.mode) not in trailing]


def _spec_of(model: str) -> ModelSpec:
    if model in SHAPES:
        return spec_from_config(json.loads(config_of_shape(model).read_text()), model)
    return Model(Settings(model=model, skip_tokenizer_init=True)).spec


def _with_ceilings(cells: list[Cell]) -> list[Cell]:
    """A limit is the best that the machine ever showed, since a busy moment would flatter all."""
    limits = Limits(*map(max, zip(*(cell["limits"] for cell in cells), strict=True)))
    for cell in cells:
        workload = _heat(cell["source"]).named(cell["workload"])
        spec = _spec_of(cell["source"])
        cell["ceiling"] = workload.rate(least_seconds(spec, workload, cell["width"], limits))
    return cells


@click.command(context_settings={"show_default": True})
@click.option("--model", "models", multiple=True, help="Race only these. Any model will do.")
@click.option("--width", "widths", multiple=True, type=click.Choice(WIDTHS + GGUF_WIDTHS))
@click.option("--workload", "workloads", multiple=True, type=click.Choice(list(_BY_NAME)))
@click.option("--rounds", type=click.IntRange(min=0), default=3, help="0 only writes the results.")
@click.option("--processor", default=machine.processor_name(), help="What to call this machine.")
@click.option(
    "--ik-llama",
    type=click.Path(
        path_type=Path, dir_okay=False, exists=True, executable=True, resolve_path=True
    ),
    help="Also race ik_llama.cpp: the path of llama-batched-bench in your own build of it.",
)
@peers_option
@click.option(
    "--results",
    type=click.Path(path_type=Path, file_okay=False, exists=True),
    default=Path(__file__).parents[1] / "docs" / "races",
    help="The folder that has each processor's figures, page and chart.",
)
def race(
    models: tuple[str, ...],
    widths: tuple[str, ...],
    workloads: tuple[str, ...],
    rounds: int,
    processor: str,
    ik_llama: Path | None,
    peers: Path,
    results: Path,
) -> None:
    """Runs the engines in turn. Cells that are not raced keep this processor's last results."""
    threads = default_threads()
    saved = results / ("-".join(re.findall(r"[a-z0-9]+", processor.lower())) + ".json")
    kept = json.loads(saved.read_text()) if saved.exists() else {"version": 1, "threads": threads}
    if kept["threads"] != threads:
        raise click.UsageError(
            f"{saved} is for {kept['threads']} threads; choose another --processor"
        )
    cells = kept.setdefault("cells", {})
    for heat in map(_heat, models or PROGRAMME) if rounds else ():
        is_shape = heat.model in SHAPES
        checkpoint = random_checkpoint(peers, heat.model) if is_shape else Checkpoint(heat.model)
        name = checkpoint.label.removesuffix("-Instruct").removesuffix("-instruct")
        kinds = [*heat.peers, *([partial(IkLlamaCpp, ik_llama)] if ik_llama else [])]
        installed = [kind(peers, checkpoint, threads) for kind in kinds]
        for width in widths or heat.widths:
            if width in GGUF_WIDTHS:
                entrants = _ours(LlamaCpp(peers, checkpoint, threads).gguf(width), threads)
            else:
                entrants = _ours(checkpoint.folder, threads, *width_flags(width))
            entrants += [entrant for peer in installed for entrant in peer.entrants(width)]
            for workload in list(map(heat.named, workloads)) or heat.workloads:
                small = cells.get(f"{Path(DEFAULT_MODEL).name} {width} {workload.name}")
                scouted = (
                    small if heat.model in PROGRAMME.keys() - {DEFAULT_MODEL, *SHAPES} else None
                )
                cells[f"{checkpoint.label} {width} {workload.name}"] = {
                    "model": f"{name}, random weights" if is_shape else name,
                    "source": heat.model,
                    "width": width,
                    "workload": workload.name,
                    "limits": measure_limits(threads),
                    "entrants": _in_turn(_fit_for(entrants, workload, scouted), workload, rounds),
                }
                saved.write_text(json.dumps(kept) + "\n")
    if not cells:
        raise click.UsageError(f"nothing has been raced on {processor} yet")
    print(
        publish(_with_ceilings(list(cells.values())), processor, threads, saved.with_suffix(".md"))
    )


if __name__ == "__main__":
    race()
