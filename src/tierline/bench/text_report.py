"""The JSON report as text, under the labels that scripts for trtllm-bench look for."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tierline.config.sizes import format_size
from tierline.logs import printable

_RULE = "=" * 59
_QUANTILES = ("p50", "p90", "p95", "p99")
_EXTREMES = ("minimum", "maximum", "average")
_FAILURES_SHOWN = 10

Values = Mapping[str, Any]


def _format(value: object) -> str:
    if value is None:
        return "n/a"
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def _rows(rows: Values) -> list[str]:
    width = max(map(len, rows)) + 1
    return [f"{label + ':':<{width}} {_format(value)}" for label, value in rows.items()]


def _section(title: str, lines: Iterable[str]) -> list[str]:
    return [_RULE, f"= {title}", _RULE, *lines, ""]


def _breakdown(title: str, tag: str, stats: Values, order: Iterable[str]) -> list[str]:
    rows = (f"[{tag}] {name.upper():<7}: {_format(stats[name])}" for name in order)
    return ["", f"-- {title} ".ljust(len(_RULE), "-"), *rows]


def _engine(report: Values) -> list[str]:
    engine, settings = report["engine"], report["settings"]
    rows = {
        "Model": engine["model"],
        "Model Path": engine["model_path"],
        "TensorRT LLM Version": None,
        "Tierline Version": engine["version"],
        "Dtype": engine["dtype"],
        "KV Cache Dtype": engine["kv_cache_dtype"],
        "Quantization": str(engine["quantization"]),
        "Processor": report["machine"]["name"],
        "Kernels": report["ranks"][0]["kernel_target"],
        "Threads": settings["num_threads"],
    }
    return _section(f"{engine['backend'].upper()} BACKEND", _rows(rows))


def _requests(report: Values) -> list[str]:
    info = report["request_info"]
    rows = {
        "Number of requests": info["num_requests"],
        "Number of concurrent requests": info["avg_num_concurrent_requests"],
        "Average Input Length (tokens)": info["avg_input_length"],
        "Average Output Length (tokens)": info["avg_output_length"],
        "Output Digest": report["output_digest"],
    }
    return _section("REQUEST DETAILS", _rows(rows))


def _world(report: Values) -> list[str]:
    world, unused = (
        report["world_info"],
        "" if report["ranks"][0]["gpu"] else " (not applied on the CPU)",
    )
    rows = {
        "TP Size": world["tp_size"],
        "PP Size": world["pp_size"],
        "EP Size": world["ep_size"],
        "CP Size": world["cp_size"],
        "World Size": world["world_size"],
        "Max Runtime Batch Size": world["max_batch_size"],
        "Max Runtime Tokens": world["max_num_tokens"],
        "Scheduling Policy": world["scheduling_policy"],
        "KV Memory Percentage": f"{world['kv_cache_percentage']:.2%}{unused}",
        "Issue Rate (req/sec)": world["issue_rate"],
    }
    return _section("WORLD + RUNTIME INFORMATION", _rows(rows))


def _performance(totals: Values, streaming: Values | None) -> list[str]:
    rows = {
        "Request Throughput (req/sec)": totals["request_throughput_req_s"],
        "Total Output Throughput (tokens/sec)": totals["system_output_throughput_tok_s"],
        "Total Token Throughput (tokens/sec)": totals["system_total_throughput_tok_s"],
        "Total Latency (ms)": totals["total_latency_ms"],
        "Average request latency (ms)": totals["avg_request_latency_ms"],
        "Per User Output Throughput [w/ ctx] (tps/user)": totals[
            "output_throughput_per_user_tok_s"
        ],
        "Per GPU Output Throughput (tps/gpu)": totals["output_throughput_per_gpu_tok_s"],
    }
    breakdowns = []
    if streaming:
        rows |= {
            "Average time-to-first-token [TTFT] (ms)": streaming["avg_ttft_ms"],
            "Average time-per-output-token [TPOT] (ms)": streaming["avg_tpot_ms"],
            "Per User Output Speed (tps/user)": streaming["token_output_speed_tok_s"],
        }
        for title, tag, key in (
            ("Time per output token (ms)", "TPOT", "tpot_percentiles"),
            ("Time to first token (ms)", "TTFT", "ttft_percentiles"),
            ("Output speed of a request (tps/user)", "GTPS", "gen_tps_percentiles"),
        ):
            breakdowns += _breakdown(title, tag, streaming[key], _EXTREMES + _QUANTILES)
    latencies = totals["request_latency_percentiles_ms"]
    breakdowns += _breakdown("Request latency (ms)", "Latency", latencies, _QUANTILES + _EXTREMES)
    return _section("PERFORMANCE OVERVIEW", _rows(rows) + breakdowns)


def _dataset(dataset: Values) -> list[str]:
    rows = {
        "Dataset Path": dataset["dataset_path"] or "built-in synthetic workload",
        "Number of Sequences": dataset["num_requests"],
    }
    lines = [*_rows(rows), "", f"{'Input':>18}{'Output':>14}{'Seq. Length':>14}"]
    labels = ("MIN", "MAX", "AVG", *map(str.upper, _QUANTILES))
    for label, name in zip(labels, _EXTREMES + _QUANTILES, strict=True):
        values = (dataset[key][name] for key in ("isl_stats", "osl_stats", "seq_len_stats"))
        lines.append(f"{label}:" + "".join(f"{value:>14.4f}" for value in values))
    return _section("DATASET DETAILS", lines)


def _tier(label: str, tier: Values) -> dict[str, Any]:
    if not tier["blocks"]:
        return {label: "off"}
    moved = format_size(tier["bytes_read"]), format_size(tier["bytes_written"])
    rows = {
        "": f"{tier['blocks']} blocks, {tier['tokens']} tokens, {format_size(tier['bytes'])}",
        "Used Blocks": tier["used_blocks"],
        "Hit Tokens": tier["hit_tokens"],
        "Evictions": tier["evictions"],
        "Errors": tier["errors"],
        "Moved": "{} read, {} written".format(*moved),
    }
    if "committed_bytes" in tier:
        rows["Committed"] = format_size(tier["committed_bytes"])
    if "started" in tier:
        scratch = ", in a scratch folder" if tier["scratch"] else ""
        rows["Dropped Writes"] = tier["dropped_writes"]
        rows["Started"] = f"{tier['started']} ({tier['blocks_at_start']} blocks){scratch}"
    if tier["no_hit_reason"]:
        rows["Never Hit"] = tier["no_hit_reason"]
    return {f"{label} {name}".rstrip(): value for name, value in rows.items()}


def _kv_cache(report: Values) -> list[str]:
    cache, memory = report["kv_cache"], report["memory"]
    rows = {
        "Prompt Tokens": cache["prompt_tokens"],
        "Computed Prompt Tokens": cache["computed_prompt_tokens"],
        "Pauses": cache["pauses"],
    }
    for name, tier in cache["tiers"].items():
        rows |= _tier(f"{name.title()} Tier", tier)
    rows["Weights"] = format_size(memory["weight_bytes"])
    rows["Peak Memory"] = format_size(memory["peak_bytes"])
    if memory["gpu_peak_bytes"]:
        rows["Peak GPU Memory"] = format_size(memory["gpu_peak_bytes"])
    return _section("KV CACHE AND MEMORY", _rows(rows))


def _ranks(ranks: list[Values]) -> list[str]:
    lines = [
        f"Rank {r['rank']}: {r['host']}, {r['layers']} layers, {r['threads']} threads, weights"
        f" {format_size(r['weight_bytes'])}, peak {format_size(r['peak_bytes'])}"
        + (
            f", GPU {r['gpu']['number']} with {format_size(r['gpu_peak_bytes'])}"
            if r["gpu"]
            else ""
        )
        for r in ranks
    ]
    return _section("RANKS", lines) if len(ranks) > 1 else []


def _profile(profile: Values, several: bool) -> list[str]:
    lines = [f"{'Operation':<23}{'Share':>9}{'Waiting':>9}{'GB/s':>9}{'GFLOP/s':>9}"]
    for row in profile["operations"]:
        shares = (f"{row[key]:>9.1%}" for key in ("share", "waiting_share"))
        rates = (f"{row[key]:>9.1f}" for key in ("gb_per_s", "gflop_per_s") if row[key])
        lines.append("".join((f"{row['name']:<23}", *shares, *rates)))
    return _section(f"PROFILE OF RANK {profile['rank']}" if several else "PROFILE", lines)


def _notes(report: Values) -> list[str]:
    lines = [
        f"Default differs: {name} is {json.dumps(pair['tierline'])}"
        f" (trtllm-bench: {json.dumps(pair['trtllm_bench'])})".replace('"', "")
        for name, pair in report["differing_defaults"].items()
    ]
    lines += [f"Not applied: {name} ({reason})" for name, reason in report["not_applied"].items()]
    failures = report["failed_requests"]
    lines += [f"Failed: {f['place']}: {f['error']}" for f in failures[:_FAILURES_SHOWN]]
    if len(failures) > _FAILURES_SHOWN:
        lines.append(f"Failed: {len(failures) - _FAILURES_SHOWN} more, listed in the JSON report")
    if report["partial"]:
        done, total = report["request_info"]["num_requests"], report["dataset"]["num_requests"]
        lines.append(f"PARTIAL: the run was interrupted after {done} of {total} requests")
    return _section("NOTES", lines) if lines else []


def format_dataset(dataset: Values) -> str:
    return printable("\n".join(_dataset(dataset)))


def format_report(report: Values) -> str:
    lines = [
        *_engine(report),
        *_requests(report),
        *_world(report),
        *_performance(report["performance"], report.get("streaming_metrics")),
        *_dataset(report["dataset"]),
        *_kv_cache(report),
        *_ranks(report["ranks"]),
    ]
    for profile in report.get("profile", ()):
        lines += _profile(profile, several=len(report["ranks"]) > 1)
    return printable("\n".join(lines + _notes(report)))


def format_accuracy(report: Values) -> str:
    text, accuracy = report["text"], report["accuracy"]
    chosen, reference = report["chosen"], report["reference"]
    rows = {
        "Model": report["model"],
        "Text": text["path"],
        "Scored Tokens": f"{text['scored_tokens']}, in {text['windows']} x {text['window']}",
        "Mean KL Divergence": "{mean_kl_divergence:.6f} +/- {kl_standard_error:.6f}".format(
            **accuracy
        ),
        "P99 KL Divergence": f"{accuracy['p99_kl_divergence']:.6f}",
        "Top-Token Agreement": f"{accuracy['top_token_agreement']:.2%}",
    }
    columns = {
        "": ("Chosen", "Reference"),
        "Perplexity": [side["perplexity"] for side in (chosen, reference)],
        "Weights": [side["quantization"] or side["dtype"] for side in (chosen, reference)],
        "Weight Bytes": [format_size(side["weight_bytes"]) for side in (chosen, reference)],
        "KV Cache Dtype": [side["kv_cache_dtype"] for side in (chosen, reference)],
        "KV Bytes a Token": [side["kv_bytes_per_token"] for side in (chosen, reference)],
    }
    table = (f"{name:<21}{_format(a):<16}{_format(b)}" for name, (a, b) in columns.items())
    return printable("\n".join(_section("ACCURACY", [*_rows(rows), "", *table])))
