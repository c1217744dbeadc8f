import json
import signal
from array import array

from tests.server.running import serve
from tierline.server.recording import Served, TraceRecorder

SHARED = list(range(10, 74))


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_recorded_trace_replays_with_the_same_hits(own_server, bench, tmp_path):
    server = own_server(f"--record-trace={tmp_path / 'trace.jsonl'}")
    prompts = [*SHARED, 1, 2], [*SHARED, 3], [*SHARED, 1, 2]
    replies = [
        server.complete(prompt, max_tokens=3 + n, ignore_eos=True, cache_salt=salt)
        for n, (prompt, salt) in enumerate(
            zip(prompts, ["private", "private", "other"], strict=True)
        )
    ]
    list(server.chat("A secret", max_tokens=7, ignore_eos=True, stream=True))
    server.job.process.send_signal(signal.SIGTERM)
    server.job.wait()
    rows = rows_of(path := tmp_path / "trace.jsonl")
    assert [row["output_length"] for row in rows] == [3, 4, 5, 7]
    assert [row["input_length"] for row in rows[:3]] == [66, 65, 66]
    assert rows[0].keys() == {
        "trace_version",
        "timestamp_ms",
        "input_length",
        "output_length",
        "hash_ids",
    }
    assert path.stat().st_mode & 0o777 == 0o600

    report = bench("--dataset", path, "--users=1", "--num_requests=3").report
    hits = sum(reply.usage.prompt_tokens_details.cached_tokens for reply in replies)
    assert report["dataset"]["format"] == "tierline" and hits == 64
    assert report["request_info"]["cache_hit_rate"] == hits / 197


def test_only_a_shared_key_gives_the_same_ids(tmp_path, monkeypatch):
    for key in None, None, "sixteen letters!", "sixteen letters!":
        if key:
            monkeypatch.setenv("TIERLINE_TRACE_KEY", key)
        recorder = TraceRecorder(str(tmp_path / "trace"))
        recorder.record(Served(0, array("i", SHARED), None, 1))
        recorder.close()
    ids = [row["hash_ids"] for row in rows_of(tmp_path / "trace")]
    assert ids[2] == ids[3] and len({*ids[0], *ids[1], *ids[2]}) == 12


def test_a_full_volume_costs_only_the_trace(caplog):
    recorder = TraceRecorder("/dev/full")
    for _ in range(3):
        recorder.record(Served(0, array("i", SHARED), None, 1))
    recorder.close()
    assert caplog.text.count("The trace is missing requests") == 1


def test_version_1_is_read_and_a_later_one_is_refused(bench, tmp_path):
    row = '{"trace_version":1,"timestamp_ms":1798700000%03d,'
    row += '"input_length":33,"output_length":2,"hash_ids":[5,6]}\n'
    (tmp_path / "old").write_text(row % 0 + row % 40)
    assert bench("--dataset=old").report["arrivals"]["trace_seconds"] == 0.04
    (tmp_path / "new").write_text(row.replace(":1,", ":2,") % 0)
    assert "needs a later Tierline" in bench("--dataset=new").err


def test_a_path_that_cannot_be_written(tierline, tiny):
    done = tierline(*serve(tiny, "--record-trace=missing/trace.jsonl")[1:])
    assert done.status == 2 and "--record-trace cannot write" in done.err
