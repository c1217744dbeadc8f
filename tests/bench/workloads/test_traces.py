import gzip
import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from statistics import fmean, stdev

import pytest

from tests.bench.sample_files import bailian_row, public, trace_row, write_rows
from tests.checkpoints import END
from tierline import InputError, SamplingParams
from tierline.bench.load import Load, Schedule
from tierline.bench.workloads.dataset import Shaping, read_dataset
from tierline.bench.workloads.sample import Sample, conversations_of
from tierline.config.settings import Settings
from tierline.runtime import ModelInfo

AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 23:59:59.2500000,1374,44
2023-11-17 00:00:01.7500000,396,9
"""
SHAPE = [(1374, 44, 0), (396, 9, 2.5)]


def with_times(first, second):
    return f'TIMESTAMP,ContextTokens,GeneratedTokens\n"{first}",1374,44\n"{second}",396,9'


FORMS = {
    "clean": AZURE,
    "semicolons and decimal commas": AZURE.replace(",", ";").replace(".", ","),
    "tabs": AZURE.replace(",", "\t"),
    "spaces": AZURE.replace(",", " , "),
    "letter case": AZURE.lower().replace("contexttokens", "Context Tokens"),
    "title and blank rows": "[Exported] café,,\nsep=,\n\n" + AZURE.replace("\n", ",\n,,\n\n"),
    "joined files": AZURE.replace(",44\n", ",44\n\ufeffTIMESTAMP,ContextTokens,GeneratedTokens\n"),
    "index column": "".join(f"{n or ''},{row}\n" for n, row in enumerate(AZURE.splitlines())),
    "formatted numbers": AZURE.replace("1374", '"1,374"').replace("396", "396.0"),
    "thousands with a dot": AZURE.replace(",", ";").replace("1374", "1.374"),
    "gzip": gzip.compress(AZURE.replace("\n", "\r\n").encode("utf-8-sig")),
    "UTF-16": AZURE.encode("utf-16"),
    "Latin-1 title": f"café\n{AZURE}".encode("latin-1"),
    "zones": with_times("2023-11-16T23:59:59.25Z", "2023-11-17T01:00:01.75+01:00"),
    "American": with_times("11/16/23 11:59:59.25 PM", "11/17/23 12:00:01.75 AM"),
    "British": with_times("12/11/2023 23:59:59.25", "13/11/2023 0:00:01.75"),
    "German": with_times("01.02.2023 23:59:59,25", "02.02.2023 00:00:01,75"),
    "slashes": with_times("2023/11/16 23:59:59.25", "2023/11/17 00:00:01.75 UTC"),
    "month names": with_times("Thu, 16 Nov 2023 23:59:59.25", "November 17, 2023 00:00:01.75"),
    "ctime": with_times("Thu Nov 16 23:59:59.25 2023", "Fri Nov 17 00:00:01.75 UTC 2023"),
    "ordinals": with_times("November 16th, 2023 at 11:59:59.25 pm", "17th Nov 2023 0:00:01.75"),
    "other languages": with_times("16. Januar 2023 23:59:59,25", "mardi 17 janv 2023 0:00:01,75"),
    "ahead of GMT": with_times("16 Nov 2023 23:59:59.25 GMT", "17 Nov 2023 01:00:01.75 GMT+01"),
    "PM on a 24-hour clock": with_times("2023/2/1 23:59:59.25 PM", "2023/2/2 00:00:01.75 AM"),
    "milliseconds since 1970": with_times(1700179199250, 1700179201750),
    "seconds of the day": with_times(36000, 36002.5),
    "a named unit, 17 days in": with_times(1500001000, 1500003500).replace(
        "TIMESTAMP", "Time (ms)"
    ),
    "a named unit": with_times(1000, 3500).replace("TIMESTAMP", "Time (ms)"),
    "microseconds": with_times(0, 2500000).replace("TIMESTAMP", "Time (\u00b5s)"),
    "micros": with_times(0, 2500000).replace("TIMESTAMP", "timestamp_micros"),
    "a plural is no unit": '{"timestamps": 0, "input_length": 1374, "output_length": 44}'
    '{"timestamps": 2500, "input_length": 396, "output_length": 9}',
    "seconds in Mooncake's columns": "timestamp_s,input_length,output_length\n0,1374,44\n2.5,396,9",
    "a duration called time": "Time,Timestamp,Request tokens,Response tokens\n"
    "0.7,5,1374,44\n0.1,7.5,396,9",
    "Bailian as a table": "chat_id,parent_chat_id,timestamp,input_length,output_length\n"
    "0,-1,0,1374,44\n1,0,2.5,396,9",
    "Vidur": "arrived_at,num_prefill_tokens,num_decode_tokens\n0,1374,44\n2.5,396,9",
    "OpenAI's usage": AZURE.replace(
        "ContextTokens,GeneratedTokens", "prompt_tokens,completion_tokens"
    ),
    "Anthropic's usage": AZURE.replace(
        "ContextTokens,GeneratedTokens", "input_tokens,output_tokens"
    ),
    "Mooncake since 1970": json.dumps(
        [trace_row(1374, 44, [], 17e8), trace_row(396, 9, [], 17e8 + 2.5)]
    ),
    "BurstGPT": "Timestamp,Model,Request tokens,Response tokens\n5,a,1374,44\n7.5,b,396,9\n",
    "Mooncake": json.dumps([trace_row(1374, 44, [1], 500), trace_row(396, 9, [], 3000)]).upper(),
    "Mooncake as a table": "timestamp,input_length,output_length,hash_ids\n"
    '0,1374,44,"[1, 2]"\n2500,396,9,[]',
}


@pytest.fixture
def read(tiny, tmp_path):
    def read(data, **shaping):
        if isinstance(data, list):
            data = json.dumps(data)
        if not isinstance(path := data, Path):
            (path := tmp_path / "trace").write_bytes(
                data if isinstance(data, bytes) else data.encode()
            )
        return read_dataset(path, ModelInfo(Settings(model=tiny)), Shaping(**shaping))

    return read


@pytest.mark.parametrize("form", FORMS)
def test_traces_as_people_save_them(read, form):
    assert [
        (s.input_tokens, s.output_tokens, s.arrival) for s in read(FORMS[form]).samples
    ] == SHAPE


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (AZURE + "Total,1770,53", ":4: the time 'Total' is not a number or a date"),
        (AZURE + "\n2023-11-17 00:00:02,,5", ":5: ContextTokens is missing"),
        (f"```csv\n{AZURE}```", ":5: ContextTokens is missing; the row has .*'```'"),
        (AZURE.replace("396", "39.6"), ":3: ContextTokens is '39.6'"),
        (AZURE.replace("396", "-3"), ":3: ContextTokens is '-3'"),
        (AZURE.replace("396", "3.000"), ":3: .*two ways"),
        (AZURE.replace("1374", "1,374"), ":2: .*4 cells, but the header has 3"),
        (AZURE + '"2023', ":4: this row cannot be read"),
        (AZURE + ",1,1", ":4: only one of this row and .*:2 has"),
        (with_times("59:59.3", "00:01.8"), ":2: the time '59:59.3'"),
        (with_times("01/02/2023 10:00", "02/02/2023 10:00"), ":3: .*which is the month"),
        (with_times("13/11/2023 10:00", "11/14/2023 10:00"), ":3: the time '11/14"),
        (with_times("Thu Nov 16 10:00", "Fri Nov 17 10:00"), ":2: the time 'Thu Nov 16"),
        (with_times("Nov 2023 10:00", "Nov 2023 11:00"), ":2: the time 'Nov 2023"),
        (with_times("11/16/2023 10:00 EST", "11/16/2023 11:00 PST"), ":2: the time '11/16"),
        (with_times("11/16/2023 10:00", "11/16/99999999999 10:00"), ":3: the time '11/16/9"),
        (with_times(1, "nan"), ":3: the time 'nan'"),
        (
            f"# a note\n{json.dumps(trace_row(1))}",
            ":1: the file should be .* each row must be a JSON object.* starts with '# a note'",
        ),
        (AZURE.partition("\n")[2] + AZURE, ":1: this row looks like data"),
        (with_times("23-11-16 23:59:59", "23-11-17 00:00:01"), ":2: the time '23-11-16"),
        ([{"conversations": [], "media_paths": ["a"]}], ":1: images"),
        ("a,b\n1,2", ":1: .*a table with the columns of Mooncake"),
        ([trace_row(64, ids=[1, 2, 3, 4])], ":1: 4 hash_ids are too many .*--trace_block_size"),
        ([trace_row(64, ids=[1e20])], ":1: hash_ids holds"),
        ([trace_row(9) | {"input_length.1": 8}], ":1: both 'input_length' and 'input_length.1'"),
        ([{"input_length": 9}], ":1: output_length is missing.*--output_len"),
        ([trace_row(1 << 40)], ":1: input_length is"),
        ([{"conversations": ["a"]}], ":1: conversations holds"),
    ],
    ids=lambda value: value[:30] if value[0] == ":" else "",
)
def test_a_bad_trace_gets_its_row_and_cause(read, data, message):
    with pytest.raises(InputError, match=f"trace{message}"):
        read(data)


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        ("5|45,5|1.118", [0, 40.5, 1113]),
        ("5|45.5|1,118", [0, 40.5, 1113]),
        ("5|45|1.118", [0, 40, 1113]),
        ("1|1.118|2", [0, 0.118, 1]),
        ("1|1,118|2", [0, 0.118, 1]),
    ],
)
def test_the_whole_column_decides_the_decimal_mark(read, times, seconds):
    rows = "".join(f"{time};1;1\n" for time in times.split("|"))
    samples = read(f"Timestamp;Request tokens;Response tokens\n{rows}").samples
    assert [sample.arrival for sample in samples] == seconds


@pytest.mark.parametrize(
    "times", [(20231116181559, 20231116181601), (45246.5, 45246.5 + 2 / 86400)]
)
def test_numbers_that_are_dates(read, times):
    assert read(with_times(*times)).samples[1].arrival == pytest.approx(2, abs=1e-4)


def test_dateutil_is_imported_only_for_a_date_that_needs_it():
    script = (
        "import sys, tierline.cli.main\n"
        "from tierline.bench.workloads import dataset, traces\n"
        "for text in '2023-11-16 10:00', '16 Nov 2023 10:00':\n"
        "    traces.dates.parse_date(text, False)\n"
        "    print('dateutil' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"False", b"True"]


def test_bailian_has_seconds_and_blocks_of_sixteen(read, caplog):
    workload = read([bailian_row(0, 61.25, 40, [1, 2, 3]), bailian_row(1, 63.25, 33, [1, 2, 4])])
    first, second = (sample.tokens for sample in workload.samples)
    assert (workload.format, workload.seconds) == ("bailian", 2)
    assert first[:32] == second[:32] and first[32] != second[32]
    assert len(conversations_of(workload.samples)) == 1 and "not applied" not in caplog.text
    assert read([bailian_row(0, 0, 40, range(5))], trace_block_size=8).trace_block == 8


@pytest.mark.parametrize(
    ("times", "doubtful"), [((0, 30.5, 61.25), True), ((0, 1, 2), True), ((0, 0, 3000), False)]
)
def test_a_guessed_unit_is_named_and_a_doubtful_one_earns_a_warning(read, caplog, times, doubtful):
    assert read([trace_row(9, milliseconds=time) for time in times]).seconds == times[-1] / 1000
    assert "read as milliseconds" in caplog.text
    assert ("--time_scale 1000" in caplog.text) == doubtful


def test_output_len_stands_in_for_a_missing_column_and_is_not_scaled(read):
    [sample] = read([{"input_length": 100}], output_len=4, length_scale=0.5).samples
    assert (sample.input_tokens, sample.output_tokens) == (50, 4)


def test_equal_ids_are_equal_prefixes_and_no_others_are(read):
    ids = [1, 2, 3], [1, 2, 4], [2**32 + 1, 2, 3], [1], [1]
    samples = read([trace_row(45, ids=own) for own in ids], trace_block_size=16).samples
    a, b, c, short, twin = (sample.tokens for sample in samples)
    assert {len(own) for own in (a, b, c, short, twin)} == {45} and END not in a + b + c
    assert a[:32] == b[:32] and a[32:] != b[32:] and a[:16] != c[:16]
    assert short[:16] == twin[:16] == a[:16] and short[16:] != twin[16:]


def test_scaling_keeps_the_sharing(read):
    rows = [trace_row(1500, 100, [1, 2, n], 1000 * n) for n in (3, 5)] + [
        trace_row(3, 1, [9], 3000)
    ]
    a, b, least = read(rows, length_scale=0.1, time_scale=0.5).samples
    assert (a.input_tokens, a.output_tokens, b.arrival, least.length) == (150, 10, 1, 2)
    assert a.tokens[:102] == b.tokens[:102] and a.tokens[102:106] != b.tokens[102:106]


def test_sharegpt_gives_the_first_answered_question(read):
    def row(*said):
        return {"conversations": [{"from": who, "value": text} for who, text in said]}

    rows = [
        row(("gpt", "hi"), ("human", "why\ud83d"), ("gpt", "because")),
        row(("human", "?")),
        row(),
    ]
    workload = read(rows)
    assert [(s.text, s.output_tokens) for s in workload.samples] == [("why\ufffd", 7)]
    assert (workload.format, len(workload.skipped)) == ("sharegpt", 2)


@pytest.mark.parametrize(
    ("name", "kind", "requests", "seconds"),
    [
        ("mooncake_conversation.jsonl", "mooncake", 12031, 3536.999),
        ("azure_conversation.csv", "azure", 19366, 3501.721937),
        ("mt_bench_questions.jsonl", "turns", 160, None),
    ],
)
def test_public_files(read, name, kind, requests, seconds):
    workload = read(public(name))
    assert (workload.format, len(workload.samples), workload.skipped) == (kind, requests, [])
    assert workload.samples[-1].arrival == seconds


def test_rows_that_do_not_fit_are_counted_and_the_rest_arrive_on_time(bench):
    rows = [
        trace_row(9, milliseconds=1200),
        trace_row(5000),
        trace_row(9, 0),
        trace_row(9, milliseconds=1000),
    ]
    done = bench("--dataset", write_rows(rows), "--request_json=requests.json", "--output_len=3")
    dataset, requests = done.report["dataset"], json.loads(Path("requests.json").read_text())
    assert (done.status, dataset["num_requests"], dataset["num_skipped_rows"]) == (0, 2, 2)
    assert "rows.jsonl:2: it is over the model's context of 1024" in done.out
    assert [request["id"] for request in requests] == [1, 0]
    assert requests[1]["start_timestamp"] - requests[0]["start_timestamp"] == pytest.approx(
        2e8, abs=1
    )
    assert all(request["sent_timestamp"] >= request["start_timestamp"] for request in requests)
    assert list(done.report["not_applied"]) == ["--output_len"]
    assert "no row fits" in bench("--dataset", write_rows(rows[1:3])).err


def test_a_turn_continues_the_answer_before_it(bench, make_llm):
    rows = write_rows([{"turns": ["a" * 50, "b", "c"]}, {"turns": ["d"], "output_tokens": 2}])
    done = bench("--dataset", rows, "--output_len=30", "--request_json=r.json", "--streaming")
    turns = sorted(json.loads(Path("r.json").read_text()), key=lambda request: request["id"])
    assert [turn["num_total_output_tokens"] for turn in turns] == [30, 30, 30, 2]
    assert [turn["num_cached_tokens"] for turn in turns] == [0, 96, 128, 0]
    encode = (llm := make_llm()).get_tokenizer().encode
    prompt = encode(f"<s>user: {'a' * 50}\nassistant:") + turns[0]["output_tokens"]
    prompt += encode("\n<s>user: b\nassistant:")
    [result] = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=30, ignore_eos=True))
    assert (turns[1]["num_input_tokens"], turns[1]["output_tokens"]) == (
        len(prompt),
        result.outputs[0].token_ids,
    )
    assert done.report["streaming_metrics"]["avg_itl_ms"] > 0


def planned(count, **fields):
    load = Load(SamplingParams(), arrivals="rate", request_rate=20, **fields)
    schedule = Schedule(conversations_of([Sample([1], 1, "")] * count), load)
    return [time / 1e9 for _, time in schedule.take(0) + schedule.take(10**15)]


@pytest.mark.parametrize(("burstiness", "spread"), [(1, 1), (0.25, 2), (float("inf"), 0)])
def test_random_arrivals_have_the_rate_and_the_burstiness(burstiness, spread):
    times = planned(20000, burstiness=burstiness)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert fmean(gaps) == pytest.approx(0.05, rel=0.05)
    assert stdev(gaps) / fmean(gaps) == pytest.approx(spread, abs=0.1)
    assert planned(20000, burstiness=burstiness, duration=10) == [t for t in times if t < 10]


def test_the_load_changes_no_output(bench):
    loads = [], ["--request_rate=500", "--concurrency=2"], ["--request_rate=inf"]
    reports = [bench("--num_requests=6", *load).report for load in loads]
    assert len({report["output_digest"] for report in reports}) == 1
    assert [report["arrivals"]["kind"] for report in reports] == ["closed", "rate", "closed"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--arrivals=trace", "timestamps"),
        ("--burstiness=2", "needs --request_rate"),
        ("--request_rate=nan", "not a number"),
        ("--slo=ttft", "ttft=500ms"),
        ("--length_scale=0", "--length_scale"),
    ],
)
def test_bad_loads(bench, flag, message):
    done = bench(flag)
    assert done.status == 2 and message in done.err
