"""Measures what tokens and blocks cost on this machine, for one request at a time."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from tierline.bench.planning.probes import Prober, fit, probing_tiers, rounds
from tierline.bench.planning.tiers import Sizing
from tierline.runtime import Model

_LONGEST_PROBE, _PROBE_OUTPUT, _PROBING_SECONDS = 4096, 16, 20
_WRITING_PROBE, _WRITING_SECONDS = 256, 10

Counts = NDArray[np.int64]


@dataclass(frozen=True)
class Rates:
    """In seconds. A pair is a token and an earlier one that it attends to."""

    prompt_step: float
    prompt_token: float
    prompt_pair: float
    output_token: float
    output_pair: float
    host_block: float  # to swap it with one of the first tier
    disk_block: float
    disk_write: float  # what writing a block in the background takes from the requests
    probe_tokens: int

    def compute_seconds(self, inputs: Counts, cached: Counts, outputs: Counts) -> float:
        """For requests of these lengths, with all that is cached already in the first tier."""
        new, later = inputs - cached, outputs - 1
        prompts = self.prompt_step + new * (
            self.prompt_token + self.prompt_pair * (cached + new / 2)
        )
        steps = later * (self.output_token + self.output_pair * (inputs + later / 2))
        return float((prompts + steps).sum())


def _compute_costs(prober: Prober, longest: int, outputs: int) -> list[float]:
    lengths = sorted({max(1, longest // share) for share in (64, 16, 4, 2, 1)})
    prober.run(0, longest, outputs, use_cache=False)  # touches the memory
    timed = [
        [prober.run(0, n, outputs, use_cache=False) for n in lengths]
        for _ in rounds(_PROBING_SECONDS)
    ]
    each = list(zip(*timed, strict=True))
    first = [fmean(m.time_to_first_token or 1 for m in repeats) / 1e9 for repeats in each]
    later = [fmean(m.time_per_output_token or 1 for m in repeats) / 1e9 for repeats in each]
    prompt_costs = fit([(1, n, n * n / 2) for n in lengths], first)
    return prompt_costs + fit([(1, n + outputs / 2) for n in lengths], later)


def calibrate(sizing: Sizing, model: Model, longest: int) -> Rates:
    """`longest` is the most tokens in a request, with its output."""
    size, outputs = sizing.block_tokens, min(_PROBE_OUTPUT, longest // 2)
    length = min(longest - outputs, _LONGEST_PROBE)
    with probing_tiers(sizing, model, length + outputs) as prober:
        costs = _compute_costs(prober, length, outputs)
        host, disk = prober.load_costs(length, size)
        written = min(length, max(size, _WRITING_PROBE))
        write = prober.write_cost(written, outputs, size, _WRITING_SECONDS)
    step, token, pair, output_token, output_pair = costs
    return Rates(step, token, pair, output_token, output_pair, host, disk, write, length)
