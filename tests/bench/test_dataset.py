import gzip
import json

import pytest

from tierline import InputError
from tierline.bench import json_rows
from tierline.bench.dataset import Shaping, read_dataset
from tierline.config.settings import Settings
from tierline.runtime.model import Model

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
    def read(data, limit=0):
        (tmp_path / "a.jsonl").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_dataset(
            tmp_path / "a.jsonl", Model(Settings(model=tiny)), Shaping(limit)
        ).samples

    return read


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("characters", [1, 7, 1 << 18])
def test_files_as_people_save_them(read, monkeypatch, form, characters):
    monkeypatch.setattr(json_rows, "_READ_CHARACTERS", characters)
    samples = read(FORMS[form])
    assert [(len(s.tokens), s.output_tokens) for s in samples] == [(3, 4), (5, 5), (1, 6)]
    assert list(samples[0].tokens) == [1, 2, 3]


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
        ('{"prompt": "", "output_tokens": 1}', "the prompt is empty"),
        ('{"prompt": "\\ud800", "output_tokens": 1}', "not valid Unicode"),
        ('{"prompt": "a", "output_tokens": 1, "lora_request": {"a": 1}}', "LoRA"),
        ('{"prompt": "a", "output_tokens": 1, "media_paths": ["a"]}', "images"),
        ('{"turns": ["a", 1], "output_tokens": 1}', "give a list of texts"),
        ('{"prompt": "a", "output_tok', "not valid JSON"),
        ('{"prompt": "a", "output_tokens": 1', "not valid JSON"),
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
        (json.dumps(ROWS)[:-1], "never closed"),
        (FORMS["gzip"][:-20], "damaged"),
        (FORMS["UTF-16"][:-1], "damaged"),
    ],
)
def test_bad_files(read, data, message):
    with pytest.raises(InputError, match=message):
        read(data)
