import pytest
from stored_runs import make_recipe, make_result, store_run


def test_the_newest_run_gets_its_reports_even_if_it_was_killed(cli, tmp_path):
    old_run = store_run(tmp_path / "reports", [make_result()], day=0)
    killed_run = store_run(tmp_path / "reports", [make_result()], day=1)
    killed_run.get_case_directory("unfinished").mkdir()
    process = cli("report")
    assert process.code == 0
    assert "Cases that it did not finish" in process.out
    assert str(killed_run.directory / "report.html") in process.out
    assert len((killed_run.directory / "summary.csv").read_text().splitlines()) == 2
    assert not (old_run.directory / "report.html").exists()


def test_a_run_is_selected_by_id_or_directory(cli, tmp_path):
    first_run, second_run, _ = (
        store_run(tmp_path / "runs", [make_result()], day) for day in range(3)
    )
    assert cli("report", first_run.info.id, "--out", "runs").code == 0
    assert cli("report", second_run.directory).code == 0
    assert {path.parent for path in tmp_path.glob("runs/*/report.md")} == {
        first_run.directory,
        second_run.directory,
    }


def test_the_dashboard_includes_other_series_and_history_errors(cli, tmp_path):
    run = store_run(tmp_path / "reports", [make_result()], day=2)
    store_run(tmp_path / "nightly", [make_result("elsewhere", make_recipe("acme/large"))], day=0)
    corrupt_run = store_run(tmp_path / "reports", [make_result()], day=1)
    (corrupt_run.directory / "run.json").write_text("{")
    process = cli("report", "--history", "nightly")
    assert "<h3>elsewhere</h3>" in (run.directory / "report.html").read_text()
    for text in (
        process.out,
        *((run.directory / n).read_text() for n in ("report.md", "report.html")),
    ):
        assert f"{corrupt_run.directory.name}/run.json" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "nowhere"], "No run in nowhere"),
        (["typo"], "No run in typo"),
        (["--history", "gone"], "History directory gone does not exist"),
    ],
)
def test_the_error_names_a_missing_directory(cli, tmp_path, arguments, message):
    store_run(tmp_path / "reports", [make_result()])
    process = cli("report", *arguments)
    assert process.code == 2
    assert message in process.err
