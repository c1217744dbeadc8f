import json

import pytest

from tests.bench.sample_files import trace_row, write_rows
from tierline import SamplingParams
from tierline.bench.load import Load, Schedule
from tierline.bench.workloads.dataset import Shaping, fitted, read_dataset
from tierline.bench.workloads.sample import conversations_of
from tierline.config.settings import Settings
from tierline.runtime import ModelInfo

INTERLEAVED = [
    {"session_id": "a", "input_length": 70, "output_length": 3},
    {"session_id": 7, "input_length": 40, "output_length": 2},
    {"session_id": "a", "input_length": 10, "output_length": 2, "delay": 300},
    {"session_id": "7", "input_length": 5, "output_length": 2, "delay": 100},
]


@pytest.fixture
def read(tiny, tmp_path):
    def read(rows, **shaping):
        write_rows(rows, path := tmp_path / "rows.jsonl")
        return read_dataset(path, ModelInfo(Settings(model=tiny)), Shaping(**shaping))

    return read


def numbers(workload):
    return [[turn.number for turn in turns] for turns in conversations_of(workload.samples)]


def test_rows_of_a_session_add_to_its_history(read):
    workload = read(INTERLEAVED, time_scale=0.5)
    assert numbers(workload) == [[0, 2], [1, 3]]
    shapes = [(sample.input_tokens, sample.delay) for sample in workload.samples]
    assert shapes == [(70, 0), (40, 0), (83, 0.15), (47, 0.05)]
    assert not workload.flags_not_applied(Shaping(time_scale=0.5))
    assert [s.input_tokens for s in fitted(workload, 80, "max_seq_len").samples] == [70, 40, 47]


@pytest.mark.parametrize(
    "row",
    [
        trace_row(20, ids=[1]),
        {"prompt_tokens": 20, "completion_tokens": 2},
        {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
    ],
)
def test_a_log_has_each_prompt_whole(read, row):
    workload = read([row | {"session_id": "a"}] * 2)
    first, second = workload.samples
    assert numbers(workload) == [[0, 1]] and first.input_tokens == second.input_tokens


def test_a_second_child_starts_its_own_session(read):
    links = (0, -1), (1, -1), (2, 0), (3, 0), (4, 2), (5, 99)
    rows = [{"chat_id": n, "parent_chat_id": parent} | trace_row(20) for n, parent in links]
    assert numbers(read(rows)) == [[0, 2, 4], [1], [3], [5]]


def test_turns_as_objects(read):
    turns = [{"text": "Hi", "output_length": 3}, {"text": "More", "delay": 250}]
    samples = read([{"session_id": "a", "turns": turns}], output_len=9).samples
    assert [(s.output_tokens, s.delay) for s in samples] == [(3, 0), (9, 0.25)]
    assert samples[1].history_tokens == samples[0].length


def test_a_turn_waits_for_its_delay_and_for_its_time_in_the_trace(read):
    first, later = trace_row(9, milliseconds=1000), {"input_length": 9, "output_length": 1}
    rows = first, later | {"timestamp": 6000}, later | {"delay": 2000}, later
    samples = read([row | {"session_id": "a"} for row in rows]).samples
    schedule = Schedule(conversations_of(samples), Load(SamplingParams(), arrivals="trace"))
    schedule.take(100)
    assert [schedule.due(s, 200) for s in samples[1:]] == [5 * 10**9 + 100, 2 * 10**9 + 200, None]
    assert schedule.due(samples[1], 6 * 10**9) is None


def test_users_start_over_one_mean_pause(read):
    load = Load(SamplingParams(), concurrency=2, staggered=True)
    schedule = Schedule(conversations_of(read(INTERLEAVED).samples), load)
    assert len(schedule.take(0)) == 1 and schedule.seconds_to_next(0) == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"delay": -1}, "delay is -1"),
        ({"delay": "1s"}, "milliseconds"),
        ({"session_id": [1]}, "session_id is"),
    ],
)
def test_bad_keys_are_named(bench, change, cause):
    done = bench("--dataset", write_rows([INTERLEAVED[0], INTERLEAVED[2] | change]))
    assert done.status == 2 and cause in done.err and "rows.jsonl:2" in done.err


def check_pauses(requests):
    by_id = {request["id"]: request for request in requests}
    assert [by_id[n]["num_input_tokens"] for n in range(4)] == [70, 40, 83, 47]
    for earlier, later, pause in (0, 2, 300), (1, 3, 100):
        assert by_id[later]["start_timestamp"] - by_id[earlier]["end_timestamp"] >= pause * 0.99e6
    assert by_id[1]["start_timestamp"] >= by_id[2]["end_timestamp"]  # the one user was busy
    return by_id


def test_the_engine_pauses_between_turns_and_hits_their_history(bench, tmp_path):
    done = bench("--dataset", write_rows(INTERLEAVED), "--users=1", "--request_json=r.json")
    by_id = check_pauses(json.loads((tmp_path / "r.json").read_text()))
    assert done.status == 0 and [by_id[n]["num_cached_tokens"] for n in (2, 3)] == [64, 32]


def test_an_endpoint_gets_the_same_pauses(remote):
    check_pauses(remote("--dataset", write_rows(INTERLEAVED), "--users=1").requests)


def test_the_agent_workload_hits_what_the_plan_says(tierline, bench, tiny, tmp_path):
    shape = "--num-sessions=3", "--num-turns=3", "--system-len=64", "--pause-mean=5"
    lengths = "--input-mean=20", "--output-mean=10"
    tierline("bench", "-m", tiny, "prepare-dataset", "--output=a.jsonl", "agent", *shape, *lengths)
    rows = [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    assert len(rows) == 9 and rows[0]["input_ids"][:64] == rows[3]["input_ids"][:64]
    assert not rows[3]["delay"] and any(row["delay"] for row in rows)
    report = bench("--dataset=a.jsonl", "--users=1").report
    assert report["dataset"]["num_conversations"] == 3
    flags = "--dataset=a.jsonl", "--load_format=dummy", "--report_json=plan.json"
    assert tierline("bench", "-m", tiny, "plan-cache", *flags).status == 0
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert plan["best_hit_rate"] == report["request_info"]["cache_hit_rate"] > 0.6


@pytest.mark.parametrize("flag", ["--request_rate=1", "--concurrency=1", "--arrivals=trace"])
def test_users_exclude_other_loads(bench, flag):
    assert "--users sets the load" in bench("--users=2", flag).err


@pytest.mark.parametrize("delay", ["1300.5", "1300,5"])
def test_a_table_from_a_spreadsheet(tiny, tmp_path, delay):
    text = f"Session ID;Input Length;Output Length;DELAY\na;70;3;0\na;10;2;{delay}\n"
    (path := tmp_path / "rows.csv").write_text(text)
    later = read_dataset(path, ModelInfo(Settings(model=tiny)), Shaping()).samples[1]
    assert (later.input_tokens, later.delay) == (83, 1.3005)


def test_a_batch_files_body_is_read_for_every_route_and_its_idle_keys_are_named(bench, caplog):
    said = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    bodies = {
        "/v1/chat/completions": {"messages": said, "max_tokens": 3, "temperature": 1, "n": 4},
        "/v1/responses": {"instructions": "Be brief", "input": "Hi", "max_output_tokens": 3},
    }
    digests = set()
    for url, body in bodies.items():
        rows = write_rows([{"custom_id": "a", "url": url, "body": body}])
        digests.add(bench("--dataset", rows, "--users=2").report["dataset"]["digest"])
    assert len(digests) == 1 and "only 1 sessions" in caplog.text
    assert all(f"rows' {key} is not applied" in caplog.text for key in ("temperature", "n"))
