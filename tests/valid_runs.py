"""Measure a case through the command on a machine whose CPUs may be oversubscribed."""

import json
import shutil

MAX_ATTEMPTS = 5


def measure_valid_case(cli, project, *arguments):
    """Return the case directory and the content of result.json of a run with status `ok`.

    The client marks a run `invalid` if the scheduler delays it. Such a run is deleted, along with
    the engine's event log, and repeated.
    """
    for _ in range(MAX_ATTEMPTS):
        project.event_log_path.unlink(missing_ok=True)
        process = cli(*arguments)
        assert process.code in (0, 1), process.err
        run_directory = (project.directory / "reports/latest").resolve()
        (path,) = run_directory.glob("cases/*/result.json")
        result = json.loads(path.read_text())
        if result["status"] != "invalid":
            break
        shutil.rmtree(run_directory)
    assert result["status"] == "ok", result["reason"]
    assert process.code == result["failed"]
    return path.parent, result
