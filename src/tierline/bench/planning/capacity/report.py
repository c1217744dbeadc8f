"""A capacity plan as text and tables."""

from tierline.bench.planning.capacity.demand import UNITS
from tierline.bench.planning.plan_report import percent, settings_yaml
from tierline.bench.reports.objectives import objectives_table, verdict
from tierline.bench.reports.text_layout import Values, brief, labelled, section, table
from tierline.bench.reports.text_report import omissions
from tierline.config.sizes import format_size

_RESOURCES = {
    "cache": "the size of the cache",
    "max_batch_size": "max_batch_size",
    "max_step_time": "max_step_time",
    "policy": "the router's policy",
    "prefill": "compute, most of it for prefill, so more replicas would help",
    "decode": "compute, most of it for decode, so more replicas would help",
    "speed": "the speed of a single replica, so more of them would not help",
}
_TIERS = {"primary": "First", "host": "Host", "disk": "Disk", "remote": "Remote"}
_UNSOUND = "overloaded", "too_short"
_SHOWN = "ttft_p50", "ttft_p95", "tpot_p50", "tpot_p95", "e2e_p50", "e2e_p95"


def verdict_of(report: Values) -> str:
    limit = report["limit"]
    if not limit["objective"]:
        return "No load that was tried finds a limit; the workload is too short to show one"
    if (missed := limit["objective"]) == "too_short":
        load = "a higher load" if report["plan"]["passed"] else "this load"
        return f"The workload is too short to judge {load}, whose arrivals would end too soon"
    failure = "The queue keeps growing" if missed == "overloaded" else f"{missed} is missed"
    when = " first as the load rises" if report["plan"]["passed"] else ""
    return f"{failure}{when}. The limit is {_RESOURCES[limit['resource']]}"


def capacity_facts(report: Values) -> dict[str, str]:
    plan, dataset, machine = report["plan"], report["dataset"], report["calibration"]["machine"]
    unit, figures = UNITS[report["load"]["kind"]], plan["prediction"]
    facts = {
        "Model": report["model"],
        "Dataset": f"{dataset['dataset_path']} ({dataset['num_requests']:,} requests)",
        "Machine": f"{machine['gpu'] or machine['processor']}, {machine['threads']} threads a rank",
        f"Load ({unit})": brief(report["load"]["value"]),
        "Highest Passing Load": brief(report["limit"]["highest_passing"]),
        "Replicas": str(plan["replicas"]),
        **({"Routing": plan["policy"]} if plan["replicas"] > 1 else {}),
        "Memory Of Each": format_size(plan["memory_bytes"]),
    }
    for tier, label in _TIERS.items():
        if size := plan[f"{tier}_bytes"]:
            facts[f"{label} Tier"] = format_size(size)
    facts["Longest Request (tokens)"] = f"{plan['max_seq_len']:,}"
    facts["Cache Hit Rate"] = percent(figures["cache_hit_rate"])
    facts["Time With Work"] = percent(figures["busy_share"])
    if goodput := figures.get("goodput"):
        facts["Good Requests"] = percent(goodput["attainment"])
    if cost := report["cost"]:
        facts["Cost Per Hour"] = f"{cost['per_hour']:.4g}"
        facts["Per Million Tokens"] = f"{cost['per_million_tokens']:.4g}"
        facts["Per Million Output Tokens"] = f"{cost['per_million_output_tokens']:.4g}"
    return facts


def curve_rows(report: Values) -> list[list[str]]:
    names = list(report["plan"]["prediction"]["objectives"]["each"])
    rows = [[UNITS[report["load"]["kind"]], *(f"{name} (ms)" for name in names), "Hits", "Result"]]
    for point in report["curve"]:
        if figures := point["prediction"]:
            values = (brief(figures["objectives"]["each"][name]["value_ms"]) for name in names)
            result = next((key for key in _UNSOUND if figures[key]), verdict(point["passed"]))
            rows.append(
                [
                    brief(point["load"]),
                    *values,
                    percent(figures["cache_hit_rate"]),
                    result.replace("_", " "),
                ]
            )
    return rows


def verification_rows(verification: Values) -> list[list[str]]:
    both = verification["predicted"], verification["measured"]
    times = {name: [one["percentiles_ms"].get(name) for one in both] for name in _SHOWN}
    for name in both[0]["objectives"]["each"]:
        times[name] = [one["objectives"]["each"][name]["value_ms"] for one in both]
    rows = [["", "Predicted", "Measured", "Error"]]
    for name, (predicted, measured) in times.items():
        error = f"{predicted / measured - 1:+.0%}" if predicted and measured else ""
        rows.append([f"{name} (ms)", brief(predicted), brief(measured), error])
    rows.append(["Cache hit rate", *(percent(one["cache_hit_rate"]) for one in both), ""])
    return [*rows, ["Objectives", *(verdict(one["objectives"]["passed"]) for one in both), ""]]


def verification_note(report: Values) -> str:
    done, planned = report["verification"], report["plan"]["replicas"]
    load = brief(done["load"])
    return f"Verified with {done['replicas']} of {planned} replicas, at a load of {load}"


def capacity_notes(report: Values) -> list[str]:
    figures = report["plan"]["prediction"]
    each = figures["objectives"]["each"].values()
    notes = [verdict_of(report), *omissions(report)]
    if not report["plan"]["passed"]:
        notes.insert(0, "NO SETUP PASSES; this is the one that came closest")
    elif report["load"]["kind"] in ("rate", "speed") and figures["overloaded"] is None:
        notes.append("The workload is too short to tell whether the queue keeps growing")
    if not all(one["supported"] for one in each):
        notes.append("* Too few requests to tell this percentile from the maximum")
    return notes


def format_capacity(report: Values) -> str:
    objectives = objectives_table(report["plan"]["prediction"]["objectives"], "Predicted")
    lines = [*labelled(capacity_facts(report)), "", *table(objectives), ""]
    text = section("CAPACITY PLAN", [*lines, *capacity_notes(report)])
    text += section("LATENCY AGAINST LOAD", table(curve_rows(report)))
    if verification := report["verification"]:
        lines = [*table(verification_rows(verification)), "", verification_note(report)]
        text += section("VERIFICATION", lines)
    if settings := report["settings"]:
        text += section("SETTINGS", settings_yaml(settings).splitlines())
    return "\n".join(text)
