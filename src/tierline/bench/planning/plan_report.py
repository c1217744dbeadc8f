"""A plan as text, and its settings as YAML."""

import io
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML

from tierline.bench.planning.tiers import TierBlocks
from tierline.bench.reports.json_report import skipped_rows
from tierline.bench.reports.metrics import ratio
from tierline.bench.reports.text_layout import Values, brief, labelled, section, table
from tierline.bench.reports.text_report import omissions
from tierline.bench.workloads.dataset import Workload
from tierline.config.sizes import format_size

_COLUMNS = {
    "predicted_hit_rate": "Predicted hits",
    "measured_hit_rate": "Measured hits",
    "predicted_seconds": "Predicted (s)",
    "measured_seconds": "Measured (s)",
    "predicted_seconds_saved": "Saved (s)",
}


def settings_yaml(settings: Mapping[str, Any]) -> str:
    tree: dict[str, Any] = {}
    for name, value in settings.items():
        block, _, key = name.rpartition(".")
        (tree.setdefault(block, {}) if block else tree)[key] = value
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1 << 30
    yaml.dump(tree, text)
    return text.getvalue()


def dataset_summary(workload: Workload) -> dict[str, Any]:
    return {
        "dataset_path": str(workload.path and workload.path.absolute()),
        "format": workload.format,
        "num_requests": len(workload.samples),
        "prompt_tokens": sum(sample.input_tokens for sample in workload.samples),
        **skipped_rows(workload),
    }


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2%}"


def plan_rows(report: Values) -> list[list[str]]:
    """With a header."""
    labelled_rows = [
        (
            f"{row['blocks']:,}",
            row["bytes"],
            percent(ratio(point["hit_blocks"], point["total_blocks"])),
            row,
        )
        for row, point in zip(report["capacities"], report["hit_curve"], strict=True)
    ]
    for name in ("current", "recommended"):
        capacity = TierBlocks(**report[name]["tier_blocks"]).capacity
        labelled_rows.append((name, capacity * report["block_bytes"], "", report[name]))
    keys = [k for k in _COLUMNS if any(row.get(k) is not None for *_, row in labelled_rows)]
    rows = [["Trace blocks", "Size", "Trace hits", *(_COLUMNS[key] for key in keys)]]
    for label, size, hits, row in labelled_rows:
        cells = (
            (percent if "rate" in key else brief)(row[key]) if key in row else "" for key in keys
        )
        rows.append([label, format_size(size), hits, *cells])
    return rows


def plan_facts(report: Values) -> dict[str, str]:
    dataset, enough, size = report["dataset"], report["enough"], report["tokens_per_block"]
    facts = {
        "Model": report["model"],
        "Dataset": f"{dataset['dataset_path']} ({dataset['format']})",
        "Requests": f"{dataset['num_requests']:,} ({dataset['num_skipped_rows']:,} rows skipped)",
        "Trace Block": f"{report['trace_block_size']} tokens, scaled by {report['length_scale']:g}",
        "Engine Block": f"{size} tokens, {format_size(report['block_bytes'])}",
        "Best Hit Rate": percent(report["best_hit_rate"]),
        f"Cache For {enough['target']:.0%} Of That": format_size(enough["bytes"]),
        "First Tier": format_size(enough["primary_bytes"]),
        "Host Tier Worth Having": format_size(enough["host_bytes"]),
        "Or Disk Tier Worth Having": format_size(enough["disk_bytes"]),
    }
    if rates := report["calibration"]:
        token = rates["prompt_token"] + rates["prompt_pair"] * rates["probe_tokens"] / 2
        token += rates["prompt_step"] / rates["probe_tokens"]
        speeds: dict[str, float | None] = {"Prefill": 1 / token}
        speeds |= {f"{t.title()} Loads": ratio(size, rates[f"{t}_block"]) for t in ("host", "disk")}
        facts |= {f"{name} (tokens/sec)": brief(speed) for name, speed in speeds.items()}
    return facts


def plan_notes(report: Values) -> list[str]:
    count = "one" if report["concurrency"] == 1 else report["concurrency"]
    lines = [
        "Trace hits: the share of the trace's blocks that a plain LRU cache finds",
        f"Predicted: the engine's share of prompt tokens, on the rows that fit, {count} at a time",
        f"The recommended first tier has room to run {count} at a time; see --concurrency",
        f"It holds a request of up to {report['longest_request']:,} tokens; see --max_seq_len",
        *omissions(report),
    ]
    if not report["dataset"]["num_requests"]:
        lines.append("No row fits the model, so only the trace hits say anything")
    if not (report["best_hit_rate"] or any(point["hit_blocks"] for point in report["hit_curve"])):
        lines.append("No shared prefix was found. A trace records those only in a key hash_ids")
    return lines


def format_plan(report: Values) -> str:
    lines = [*labelled(plan_facts(report)), "", *table(plan_rows(report)), "", *plan_notes(report)]
    settings = settings_yaml(report["recommended"]["settings"]).splitlines()
    return "\n".join(section("CACHE PLAN", lines) + section("RECOMMENDED SETTINGS", settings))
