"""A server's log is read in bounded blocks, and stored once."""

import tempfile
import tracemalloc

import pytest

from harness.engines import log as log_module
from harness.engines.log import MAX_EXCERPT_BYTES, ServerLog
from harness.redaction.text import Redactor

SECRETS = ("QRSTUV WXYZ", "hf_" + "Q" * 30, "http://Q:QRSTUVWXYZ@host", "Bearer QRSTUVWXYZ")


@pytest.fixture
def log_file():
    with tempfile.TemporaryFile(buffering=0) as file:
        yield file


@pytest.fixture
def small_blocks(monkeypatch):
    for name, size in {"_CONTEXT_BYTES": 40, "_BLOCK_BYTES": 100, "MAX_EXCERPT_BYTES": 300}.items():
        monkeypatch.setattr(log_module, name, size)


def test_huge_line_keeps_its_head_and_tail_in_bounded_memory(log_file):
    log_file.write(b"head")
    log_file.seek(2**32)  # A sparse file takes no disk space.
    log_file.write(b"tail")
    log = ServerLog(log_file)
    tracemalloc.start()
    excerpt, tail = log.read_excerpt(0, log.size), log.read_tail(str)
    block = next(log.read_blocks(0, log.size))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak_bytes < 4 * MAX_EXCERPT_BYTES
    head, marker, rest = excerpt.split("\n")
    assert marker == f"[recipebench omitted {log.size - len(head) - len(rest):,} bytes here.]"
    assert len(excerpt) <= MAX_EXCERPT_BYTES
    assert (head[:4], block[:4], rest[-4:], tail[-4:]) == ("head", "head", "tail", "tail")


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("separator", [" ", "\n"])
@pytest.mark.parametrize("secret", SECRETS)
def test_secret_is_redacted_wherever_the_log_is_cut(log_file, secret, separator):
    redact, log = Redactor(SECRETS[:1]).redact, ServerLog(log_file)
    for shift in range(len(secret) + 1):
        text = "a" * shift + f" {secret}{separator}" * 40 + "z" * shift
        log_file.seek(0)
        log_file.write(text.encode())
        blocks = "".join(log.read_blocks(0, log.size, redact))
        outputs = log.read_excerpt(shift, log.size, redact), redact(log.read_tail(redact)), blocks
        assert set("QRSTUVWXYZ").isdisjoint("".join(outputs))
        assert blocks.count("***") >= 40


@pytest.mark.usefixtures("small_blocks")
def test_blocks_are_whole_lines_and_lose_nothing(log_file):
    log_file.write((text := "".join(f"línea {number}\n" for number in range(99))).encode())
    log = ServerLog(log_file)
    blocks = list(log.read_blocks(0, log.size))
    assert "".join(blocks) == text
    assert {block[-1] for block in blocks} == {"\n"}


def test_cases_that_share_a_server_store_only_their_part(project):
    project.write_recipe("chat", env={"SCRIPTED_SAY_EACH": "a b c"})
    project.write_file("list.yml", [{"recipe": "chat", "matrix": {"seed": [1, 2, 3]}}])
    project.run_pytest_in_process()

    paths = project.directory.glob("reports/latest/cases/*/engine.log")
    logs = [path.read_text() for path in sorted(paths)]
    assert [log.count("a b c") for log in logs] == [9, 9, 9]
    assert ["Listening on port" in log for log in logs] == [True, False, False]
    assert logs[2].startswith("[The server started for chat[seed:1].]\n")
