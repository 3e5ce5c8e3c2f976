"""An I/O error names the path that the user knows."""

import errno
import os

import pytest

from harness.files import replace_atomically, write_text


def test_failed_write_names_the_target(tmp_path):
    path = tmp_path / "result.json"
    with pytest.raises(OSError, match="No space") as raised, replace_atomically(path) as temporary:  # noqa: PT012
        temporary.symlink_to("/dev/full")
        temporary.write_text("a")
    assert (raised.value.errno, raised.value.filename) == (errno.ENOSPC, str(path))
    assert os.listdir(tmp_path) == []  # noqa: PTH208


def test_dangling_link_is_not_a_directory(tmp_path):
    (link := tmp_path / "link").symlink_to("missing/directory")
    with pytest.raises(NotADirectoryError) as raised:
        write_text(link / "result.json", "a")
    assert raised.value.filename == str(link)


@pytest.mark.parametrize("is_in_list", [False, True])
def test_pytest_reports_an_unusable_path_without_a_traceback(project, is_in_list):
    name = "a" * 300 + ".yaml"
    project.write_file("list.yml", [name])
    process = project.run_pytest_in_process(test_list="list.yml" if is_in_list else name)
    assert name in process.out
    assert "harness/" not in process.out
    assert process.returncode == (2 if is_in_list else 4)
