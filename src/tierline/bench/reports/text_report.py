"""The JSON report as text, under the labels that scripts for trtllm-bench look for."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

from tierline.bench.reports.objectives import objectives_table
from tierline.bench.reports.text_layout import RULE, Values, format_value, labelled, section, table
from tierline.config.sizes import format_size

_QUANTILES = ("p50", "p90", "p95", "p99")
_EXTREMES = ("minimum", "maximum", "average")
_FAILURES_SHOWN = 10


def _breakdown(
    title: str, tag: str, stats: Values, order: Iterable[str], weak: Iterable[str]
) -> list[str]:
    rows = [f"[{tag}] {name.upper():<7}: {format_value(stats[name])}" for name in order]
    if names := ", ".join(weak).upper():
        rows.append(f"Unsupported by so small a sample: {names}")
    return ["", f"-- {title} ".ljust(len(RULE), "-"), *rows]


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
        "Compute Precision": engine.get("compute_precision"),
        "Processor": report["machine"]["name"],
        "Kernels": report["ranks"][0]["kernel_target"],
        "Threads": settings["num_threads"],
    }
    return section(f"{engine['backend'].upper()} BACKEND", labelled(rows))


def _endpoint(report: Values) -> list[str]:
    endpoint = report["endpoint"]
    rows = {
        "Model": report["engine"]["model"],
        "URL": endpoint["url"],
        "Served Model Name": endpoint["served_model_name"],
        "Cache State": report["benchmark"]["cache_state"],
        "Cached Prompt Tokens": endpoint["cached_tokens"],
    }
    return section("ENDPOINT", labelled(rows))


def fleet_table(fleet: Values) -> list[list[str]]:
    tiers = [name for name, hits in fleet["hit_tokens"].items() if hits]
    counts = "requests", "prompt_tokens", "output_tokens"
    rows = [
        ["Replica", "Requests", "Prompt tokens", "Output tokens", *(f"{t} hits" for t in tiers)]
    ]
    for one in *fleet["replicas"], {**fleet, "url": "All"}:
        figures = [*(one[key] for key in counts), *(one["hit_tokens"].get(t, 0) for t in tiers)]
        rows.append([one["url"], *map(str, figures)])
    return rows


def _fleet(fleet: Values) -> list[str]:
    rows = {
        "Cache Hit Rate": fleet["cache_hit_rate"],
        "Busiest Over Mean, Requests": fleet["imbalance"]["requests"],
        "Busiest Over Mean, Computed Tokens": fleet["imbalance"]["computed_tokens"],
    }
    return section("FLEET", [*table(fleet_table(fleet)), "", *labelled(rows)])


def _arrivals(report: Values) -> list[str]:
    arrivals = report["arrivals"]
    if not (lag := arrivals["sender_lag_ms"]):
        return []
    plan = "{request_rate:g} req/sec, burstiness {burstiness}"
    rows = {
        "Planned": (
            plan if arrivals["request_rate"] else "the trace's {trace_seconds:.3f} s"
        ).format(**arrivals),
        "Average Sender Lag (ms)": lag["average"],
        "Maximum Sender Lag (ms)": lag["maximum"],
    }
    return section("ARRIVALS", labelled(rows))


def _goodput(goodput: Values) -> list[str]:
    rows = {
        f"Over {limit:g} ms of {name.upper()}": goodput["missed"][name]
        for name, limit in goodput["slo_ms"].items()
    }
    rows["Good Requests"] = f"{goodput['good_requests']} ({goodput['attainment'] or 0:.1%})"
    rows["Request Goodput (req/sec)"] = goodput["request_goodput_req_s"]
    rows["Output Goodput (tokens/sec)"] = goodput["output_goodput_tok_s"]
    return section("GOODPUT", labelled(rows))


def _objectives(objectives: Values) -> list[str]:
    lines = table(objectives_table(objectives))
    if not all(objective["supported"] for objective in objectives["each"].values()):
        lines.append("* Too few requests to tell this percentile from the maximum")
    return section("OBJECTIVES", lines)


def _requests(report: Values) -> list[str]:
    info = report["request_info"]
    rows = {
        "Number of requests": info["num_requests"],
        "Number of concurrent requests": info["avg_num_concurrent_requests"],
        "Average Input Length (tokens)": info["avg_input_length"],
        "Average Output Length (tokens)": info["avg_output_length"],
        "Output Digest": report["output_digest"],
    }
    return section("REQUEST DETAILS", labelled(rows))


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
    return section("WORLD + RUNTIME INFORMATION", labelled(rows))


def _performance(report: Values) -> list[str]:
    totals, streaming = report["performance"], report.get("streaming_metrics")
    weak = report["unsupported_percentiles"]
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
            "Average inter-token latency [ITL] (ms)": streaming["avg_itl_ms"],
            "Per User Output Speed (tps/user)": streaming["token_output_speed_tok_s"],
        }
        for title, tag, key in (
            ("Time per output token (ms)", "TPOT", "tpot_percentiles"),
            ("Gaps between the chunks of a stream (ms)", "ITL", "itl_percentiles"),
            ("Time to first token (ms)", "TTFT", "ttft_percentiles"),
            ("Output speed of a request (tps/user)", "GTPS", "gen_tps_percentiles"),
        ):
            breakdowns += _breakdown(
                title, tag, streaming[key], _EXTREMES + _QUANTILES, weak.get(key, ())
            )
    key = "request_latency_percentiles_ms"
    breakdowns += _breakdown(
        "Request latency (ms)", "Latency", totals[key], _QUANTILES + _EXTREMES, weak.get(key, ())
    )
    return section("PERFORMANCE OVERVIEW", labelled(rows) + breakdowns)


def _decoding(stats: Values) -> list[str]:
    rows = {
        "Steps With a Draft": stats["drafts"],
        "Proposed Tokens": stats["proposed_tokens"],
        "Accepted Tokens": stats["accepted_tokens"],
    }
    lines = labelled(rows)
    for title, tag, key in (
        ("Draft tokens of a request, at max_draft_len", "DT", "num_draft_tokens"),
        ("Accepted draft tokens of a request", "ADT", "num_accepted_draft_tokens"),
        ("Draft acceptance rate", "DAR", "draft_acceptance_rate"),
        ("Acceptance length (tokens a step)", "AL", "acceptance_length"),
    ):
        values = {
            name: v if v is None else f"{v:.2f}" for name, v in stats[f"{key}_percentiles"].items()
        }
        lines += _breakdown(title, tag, values, _EXTREMES + _QUANTILES, ())
    return section(f"DECODING STATISTICS ({stats['mode']})", lines)


def _dataset(dataset: Values) -> list[str]:
    rows = {
        "Dataset Path": dataset["dataset_path"] or "built-in synthetic workload",
        "Dataset Format": dataset["format"],
        "Number of Sequences": dataset["num_requests"],
        "Skipped Rows": dataset["num_skipped_rows"],
    }
    lines = [*labelled(rows), "", f"{'Input':>18}{'Output':>14}{'Seq. Length':>14}"]
    labels = ("MIN", "MAX", "AVG", *map(str.upper, _QUANTILES))
    for label, name in zip(labels, _EXTREMES + _QUANTILES, strict=True):
        values = (dataset[key][name] for key in ("isl_stats", "osl_stats", "seq_len_stats"))
        lines.append(f"{label}:" + "".join(f"{value:>14.4f}" for value in values))
    return section("DATASET DETAILS", lines)


def _tier(label: str, tier: Values) -> dict[str, Any]:
    if not (tier["blocks"] or tier.get("url")):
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
    if "url" in tier:
        rows |= {"URL": tier["url"], "Dropped Writes": tier["dropped_writes"]}
        rows["Quicker to Compute"] = tier["recomputed_tokens"]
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
    if missed := cache.get("state_miss_tokens"):
        rows["Matched, But Had No Saved State"] = missed
    for name, tier in cache["tiers"].items():
        rows |= _tier(f"{name.title()} Tier", tier)
    rows["Weights"] = format_size(memory["weight_bytes"])
    rows["Peak Memory"] = format_size(memory["peak_bytes"])
    if memory["gpu_peak_bytes"]:
        rows["Peak GPU Memory"] = format_size(memory["gpu_peak_bytes"])
    return section("KV CACHE AND MEMORY", labelled(rows))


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
    return section("RANKS", lines) if len(ranks) > 1 else []


def _profile(profile: Values, several: bool) -> list[str]:
    lines = [f"{'Operation':<23}{'Share':>9}{'Waiting':>9}{'GB/s':>9}{'GFLOP/s':>9}"]
    for row in profile["operations"]:
        shares = (f"{row[key]:>9.1%}" for key in ("share", "waiting_share"))
        rates = (f"{row[key]:>9.1f}" for key in ("gb_per_s", "gflop_per_s") if row[key])
        lines.append("".join((f"{row['name']:<23}", *shares, *rates)))
    return section(f"PROFILE OF RANK {profile['rank']}" if several else "PROFILE", lines)


def omissions(report: Values) -> list[str]:
    """The settings and the rows that a run or a plan did not use."""
    skipped = report["dataset"]["skipped_rows"]
    first = {row["cause"]: row["place"] for row in reversed(skipped)}
    counts = Counter(row["cause"] for row in skipped)
    return [
        *(f"Not applied: {name} ({reason})" for name, reason in report["not_applied"].items()),
        *(f"Skipped: {n} of the rows, such as {first[why]}: {why}" for why, n in counts.items()),
    ]


def reply_notes(report: Values) -> list[str]:
    """What was odd about the replies, and why requests failed."""
    lines = []
    if count := report.get("endpoint", {}).get("requests_without_usage"):
        lines.append(f"Counted with the tokenizer, for lack of usage: {count} of the replies")
    if count := report.get("endpoint", {}).get("short_outputs"):
        lines.append(f"Shorter than max_tokens: {count} of the replies")
    if count := report.get("endpoint", {}).get("unstreamed_replies"):
        lines.append(f"In a single chunk, and so without TPOT: {count} of the replies")
    for url, cause in report.get("fleet", {}).get("unread", {}).items():
        lines.append(f"Left out of the fleet: {url}, {cause}")
    if causes := report["failures_by_cause"]:
        lines.append("Failures by cause: " + ", ".join(f"{c} {n}" for c, n in causes.items()))
    return lines


def notes(report: Values) -> list[str]:
    lines = [
        f"Default differs: {name} is {json.dumps(pair['tierline'])}"
        f" (trtllm-bench: {json.dumps(pair['trtllm_bench'])})".replace('"', "")
        for name, pair in report.get("differing_defaults", {}).items()
    ]
    lines += omissions(report) + reply_notes(report)
    failures = report["failed_requests"]
    lines += [f"Failed: {f['place']}: {f['error']}" for f in failures[:_FAILURES_SHOWN]]
    if len(failures) > _FAILURES_SHOWN:
        lines.append(f"Failed: {len(failures) - _FAILURES_SHOWN} more, listed in the JSON report")
    if report["arrivals"].get("overloaded"):
        lines.append("OVERLOADED: the queue kept growing, so a longer run would be slower still")
    if report["partial"]:
        done, total = report["request_info"]["num_requests"], report["dataset"]["num_requests"]
        lines.append(f"PARTIAL: the run was interrupted after {done} of {total} requests")
    return lines


def format_dataset(dataset: Values) -> str:
    return "\n".join(_dataset(dataset))


def format_report(report: Values) -> str:
    is_engine = "endpoint" not in report
    lines = [
        *(_engine(report) if is_engine else _endpoint(report)),
        *_requests(report),
        *(_world(report) if is_engine else ()),
        *(_fleet(report["fleet"]) if report.get("fleet", {}).get("replicas") else ()),
        *_arrivals(report),
        *_performance(report),
        *(_decoding(report["decoding_stats"]) if "decoding_stats" in report else ()),
        *(_goodput(report["goodput"]) if "goodput" in report else ()),
        *(_objectives(report["objectives"]) if "objectives" in report else ()),
        *_dataset(report["dataset"]),
        *((*_kv_cache(report), *_ranks(report["ranks"])) if is_engine else ()),
    ]
    for profile in report.get("profile", ()):
        lines += _profile(profile, several=len(report["ranks"]) > 1)
    if remarks := notes(report):
        lines += section("NOTES", remarks)
    return "\n".join(lines)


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
        "Compute Precision": [side["compute_precision"] for side in (chosen, reference)],
        "Weight Bytes": [format_size(side["weight_bytes"]) for side in (chosen, reference)],
        "KV Cache Dtype": [side["kv_cache_dtype"] for side in (chosen, reference)],
        "KV Bytes a Token": [side["kv_bytes_per_token"] for side in (chosen, reference)],
    }
    lines = (
        f"{name:<21}{format_value(a):<16}{format_value(b)}" for name, (a, b) in columns.items()
    )
    return "\n".join(section("ACCURACY", [*labelled(rows), "", *lines]))
