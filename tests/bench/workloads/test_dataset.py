import gzip
import json

import pytest

from tests.bench.sample_files import write_rows
from tierline import InputError
from tierline.bench.workloads import json_rows
from tierline.bench.workloads.dataset import Shaping, read_dataset
from tierline.config.settings import Settings
from tierline.runtime import Model

ROWS = [
    {"task_id": 0, "input_ids": [1, 2, 3], "prompt": "unused", "output_tokens": 4},
    {"task_id": 1, "prompt": "é\u2028", "output_tokens": 5, "other": {"a": [1]}},
    {"task_id": 2, "logits": [7], "output_tokens": 6, "lora_request": None},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FORMS = {
    "clean": LINES.encode(),
    "no last newline": LINES.strip().encode(),
    "BOM and CRLF": LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": LINES.replace("\n", "\r").encode(),
    "UTF-16": LINES.encode("utf-16"),
    "UTF-16 without a mark": LINES.encode("utf-16-le"),
    "big-endian UTF-16 without a mark": LINES.encode("utf-16-be"),
    "UTF-32": LINES.encode("utf-32"),
    "UTF-32 without a mark": LINES.encode("utf-32-le"),
    "blank lines": ("\n" + LINES.replace("\n", "\n \t\n")).encode(),
    "joined files": LINES.replace("\n", "\n\ufeff").encode(),
    "array": json.dumps(ROWS).encode(),
    "indented array": json.dumps(ROWS, indent=2).encode(),
    "indented rows": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "gzip": gzip.compress(LINES.encode()),
    "numbers from a data frame": LINES.replace(": 4}", ": 4.0}").replace(": 5,", ': "5",').encode(),
}


@pytest.fixture
def read(tiny, tmp_path):
    def read(data, limit=0, **shaping):
        (tmp_path / "a.jsonl").write_bytes(data if isinstance(data, bytes) else data.encode())
        model = Model(Settings(model=tiny))
        return read_dataset(tmp_path / "a.jsonl", model, Shaping(limit, **shaping)).samples

    return read


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("characters", [1, 7, 1 << 18])
def test_files_as_people_save_them(read, monkeypatch, form, characters):
    monkeypatch.setattr(json_rows, "_READ_CHARACTERS", characters)
    samples = read(FORMS[form])
    assert [(len(s.tokens), s.output_tokens) for s in samples] == [(3, 4), (5, 5), (1, 6)]
    assert list(samples[0].tokens) == [1, 2, 3]


def test_rows_with_only_a_prompt_run_with_output_len(bench):
    rows = write_rows([{"prompt": "abc"}, {"prompt": "d", "output_tokens": 2}])
    report = bench("--dataset", rows, "--output_len=4").report
    assert report["request_info"]["avg_output_length"] == 3 and not report["not_applied"]
    assert "or in --output_len" in bench("--dataset", rows).err


ASKED = [{"role": "user", "content": "abc"}]
ANSWERED = [*ASKED, {"role": "assistant", "content": "answer"}]
TEMPLATED = "<s>user: abc\nassistant:"


@pytest.mark.parametrize(
    ("row", "prompt", "outputs"),
    [
        ({"text": "abc"}, "abc", 4),
        ({"prompt": "abc", "output_tokens": None}, "abc", 4),
        ({"prompt": "abc", "max_tokens": 9}, "abc", 9),
        ({"prompt": "abc", "max_tokens": 9, "output_tokens": 2}, "abc", 2),
        ({"prompt": "abc", "input_length": 50, "output_length": 9}, "abc", 9),
        ({"text_input": "abc", "output_length": 9}, "abc", 9),
        ({"prompt": [5, 6]}, [5, 6], 4),
        ({"prompt_token_ids": [5, 6], "output_len": 9}, [5, 6], 9),
        ({"messages": ASKED}, TEMPLATED, 4),
        ({"prompt": ASKED, "max_completion_tokens": 9}, TEMPLATED, 9),
        ({"conversation": ANSWERED}, TEMPLATED, 6),
        ({"messages": [{"role": "user", "content": [{"text": "abc"}]}]}, TEMPLATED, 4),
        ({"custom_id": "a", "body": {"messages": ANSWERED, "max_tokens": 9}}, TEMPLATED, 9),
        ('act,prompt\nx,"a, b"\n', "a, b", 4),
        ("Title\nPrompt;Output Tokens\nabc;1.200\n", "abc", 1200),
        ("prompt,output_tokens\nabc,\n", "abc", 4),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_rows_of_other_tools(read, tiny, row, prompt, outputs):
    [sample] = read(row if isinstance(row, str) else json.dumps(row), output_len=4)
    assert sample.tokens == Model(Settings(model=tiny)).prompt_tokens(prompt)
    assert sample.output_tokens == outputs


def test_keys_that_would_shape_the_load_elsewhere_earn_a_notice(read, caplog):
    row = {"text_input": "a", "output_length": 1, "timestamp": 500, "think_time": 3}
    assert read(json.dumps(row))[0].arrival is None
    assert "timestamp is not applied" in caplog.text and "think_time is not applied" in caplog.text


def test_rows_past_the_limit_are_not_read(read):
    assert len(read(LINES + "broken", limit=2)) == 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"input_ids": [1]}', "output_tokens is missing"),
        ('{"input_ids": [1], "output_tokens": 0}', "output_tokens is 0"),
        ('{"input_ids": [1], "output_tokens": true}', "output_tokens is True"),
        ('{"input_ids": [1], "output_tokens": NaN}', "output_tokens is nan"),
        ('{"input_ids": [1, 259], "output_tokens": 1}', r"input_ids\[1\] is 259"),
        ('{"input_ids": [[1]], "output_tokens": 1}', r"input_ids\[0\] is \[1\]"),
        ('{"input_ids": "1 2", "output_tokens": 1}', "give a list of token ids"),
        ('{"input_ids": [], "output_tokens": 1}', "there is no prompt"),
        ('{"question": "a"}', r"no prompt.*\['question'\].*real-dataset"),
        ('{"prompt": "a", "max_tokens": -1}', "max_tokens is -1"),
        ('{"messages": [{"role": "user", "content": [{"image_url": "a"}]}]}', "must be text"),
        ('{"messages": [{"role": "user", "content": "a"}], "tools": [{}]}', "takes no tools"),
        ('{"prompt": "", "output_tokens": 1}', "the prompt is empty"),
        ('{"prompt": "\\ud800", "output_tokens": 1}', "not valid Unicode"),
        ('{"prompt": "a", "output_tokens": 1, "lora_request": {"a": 1}}', "LoRA"),
        ('{"prompt": "a", "output_tokens": 1, "media_paths": ["a"]}', "images"),
        ('{"turns": ["a", 1], "output_tokens": 1}', "give a list of texts"),
        ('{"prompt": "a", "output_tok', "not valid JSON"),
        ('{"prompt": "a", "output_tokens": 1', "not valid JSON"),
        ('{"prompt": "a", "output_tokens": 1, }', "(remove the comma before }|trailing comma)"),
        ('{"prompt": "a" // a note', "not valid JSON .* at '// a note"),
        ("prompt,output_tokens", "must be a JSON object"),
        ('{"a": ' + "[" * 33 + "]" * 33 + "}", "nested more than 32"),
        ('{"a": ' + "[" * 100_000, "nested more than 32"),
        ('{"a": ' + "9" * 9999 + "}", "too many digits"),
        ('{"prompt": "' + "a" * (17 << 20) + '"}', "over the limit of 16,777,216"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_row_gets_its_line_and_cause(read, row, message):
    with pytest.raises(InputError, match=f"a.jsonl:5: .*{message}"):
        read(f"{LINES}\n{row}\n{LINES}")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "has no rows"),
        (b'\n{"prompt": "caf\xe9", "output_tokens": 1}', ":2: this line is not UTF-8"),
        (b"prompt,output_tokens\ncaf\xe9,1", ":2: this line is not UTF-8"),
        (json.dumps(ROWS)[:-1], "never closed"),
        (FORMS["gzip"][:-20], "damaged"),
        (FORMS["UTF-16"][:-1], "damaged"),
    ],
)
def test_bad_files(read, data, message):
    with pytest.raises(InputError, match=message):
        read(data)
