import io
import os
import pty
import re
import signal
import subprocess
import sys

from tests.cluster.processes import BIN
from tests.scripted import ANSWER, SHORT_THOUGHT


def test_piped_lines_are_one_conversation(tierline, scripted, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n\nMore\n/clear\nHi\n/exit\nUnread\n"))
    done = tierline("chat", scripted, "--system-prompt", "Rules. " * 9, "--block-size=16")
    assert (done.status, done.out) == (0, f"{ANSWER}\n" * 3)
    assert done.err.count(SHORT_THOUGHT) == 3
    figures = re.findall(r"\[7 tokens.*; (\d+) of (\d+) prompt tokens were cached", done.err)
    (none, first), (hit, second), (_, third) = [tuple(map(int, pair)) for pair in figures]
    assert none == 0 and first - 16 < hit < second and third == first


def test_a_terminal_survives_a_long_message_and_an_interruption(tiny):
    ours, theirs = pty.openpty()
    flags = "--load-format=dummy", "--num-threads=1", "--temperature=0", "--max-model-len=99999"
    flags += (
        "--max-num-tokens=99",
        "--disable-chunked-context",
        '--hf-overrides={"max_position_embeddings": 99999}',
    )
    process = subprocess.Popen(
        [BIN / "tierline", "chat", tiny, *flags], stdin=theirs, stdout=theirs, stderr=theirs
    )
    os.close(theirs)

    def wait_for(pattern):
        seen = b""
        while not re.search(pattern, seen):
            seen += os.read(ours, 1 << 16)

    try:
        wait_for(b"> ")
        os.write(ours, b"a" * 200 + b"\n")
        wait_for(rb"Error: a prompt of .*/clear[\s\S]*> ")
        os.write(ours, b"Hi\n")
        wait_for(rb"Hi\r\n[\s\S]{200}")
        process.send_signal(signal.SIGINT)
        wait_for(rb"tokens/s, stopped[\s\S]*> ")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
