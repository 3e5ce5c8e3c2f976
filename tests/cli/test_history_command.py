import json

import pytest
import yaml
from nightly import NightlyProject, make_case

from harness.results.history import load_history

VALID_CSV = (
    "started,case,output_tok_s\n2026-02-01,chat,1000.5\n2026-02-02T10:00:00+02:00,chat,990\n"
)


@pytest.fixture
def nightly(tmp_path):
    return NightlyProject(tmp_path)


@pytest.fixture
def import_csv(cli, tmp_path):
    def run_import(text, *options):
        (tmp_path / "old.csv").write_bytes(text.encode())
        return cli("history", "import", "old.csv", *options)

    return run_import


def test_list_shows_every_series_or_every_result_of_a_case(cli, nightly):
    nightly.run_series(3)
    nightly.run_case(1, make_case("[red]\x1b[2Jlong", isl=999))
    table = cli("history").out
    assert [line.split()[0] for line in table.splitlines()] == ["case", "chat", "[red]"]
    assert "\x1b" not in table
    rows = json.loads(cli("history", "list", "chat", "--json").out)
    assert [row["figures"]["output_tok_s"] for row in rows] == [1000, 1004, 995]
    assert "Did you mean 'chat'?" in cli("history", "list", "chta").err


def test_accept_writes_an_acceptance_file_and_clears_the_regression(cli, nightly, tmp_path):
    nightly.run_series(7)
    nightly.run_case(0.8)
    assert cli("history", "accept", "chat", "--reason", "A safer sampler: no.").code == 0
    [path] = (tmp_path / "accepted").iterdir()
    acceptance = yaml.safe_load(path.read_text())
    assert acceptance["reason"] == "A safer sampler: no."
    assert acceptance["levels"]["output_tok_s"] == {"was": pytest.approx(1000, abs=1), "now": 800}
    assert "accepted" in cli("history", "list").out
    assert "Nothing to accept" in cli("history", "accept", "chat").err
    assert nightly.run_case(0.8).verdict == "unchanged"


def test_accepting_several_regressions_requires_the_all_option(cli, nightly, tmp_path):
    for device in ("NVIDIA H100", "NVIDIA H200", "NVIDIA B200"):
        nightly.run_series(5, device=device)
        nightly.run_case(0.5, device=device)
    rejected = cli("history", "accept", "chat")
    assert (rejected.code, "NVIDIA H200" in rejected.err) == (2, True)
    assert cli("history", "accept", "chat", "--gpu", "h200").out.count("Accepted") == 1
    assert cli("history", "accept", "--all").out.count("Accepted") == 2


def test_imported_rows_become_the_baseline_of_a_measured_case(import_csv, nightly):
    nightly.run_case()
    rows = "".join(f"2026-02-0{day},c{day},{1000 + day},x\n" for day in range(1, 9))
    for _ in range(2):
        completed = import_csv(
            f"date,commit,tput,note\n{rows}", "--case", "chat", "--column", "output_tok_s=tput"
        )
    assert "join 1 series" in completed.out
    assert "not used (see --column): note" in completed.out
    assert len(nightly.open_history().records) == 9
    assert nightly.run_case(0.8).verdict == "regressed"


def test_rows_imported_before_the_first_run_join_on_a_second_import(import_csv, nightly):
    assert "run it once and import the file again" in import_csv(VALID_CSV).out
    nightly.run_case()
    import_csv(VALID_CSV)
    assert [len(records) for records in nightly.open_history().series.values()] == [3]


def test_import_rejects_rows_that_match_two_devices(import_csv, nightly):
    nightly.run_case()
    h200 = nightly.run_case(device="NVIDIA H200")
    assert "Choose one with --engine and --gpu" in import_csv(VALID_CSV).err
    import_csv(VALID_CSV, "--gpu", "H200")
    assert len(nightly.open_history().series[h200.series]) == 3


def test_a_row_with_zero_or_missing_throughput_is_invalid(import_csv):
    import_csv(VALID_CSV + "2026-02-03,chat,0\n2026-02-04,chat,\n")
    assert load_history()["status"].tolist() == ["ok", "ok", "invalid", "invalid"]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("\ufeff" + VALID_CSV.replace("\n", "\r\n"), ()),
        ("Nightly results\n\n" + VALID_CSV + ",,\n", ()),
        (VALID_CSV.replace(",", "\t"), ()),
        (VALID_CSV.replace(",", " , ").replace("started", "Date"), ()),
        (VALID_CSV.replace(",", ";").replace(".", ","), ("--decimal-comma",)),
        (
            "started,case,output_tok_s\n02/02/2026 08:00,chat,990\n01/02/2026 00:00,chat,1000.5",
            ("--date-format", "%d/%m/%Y %H:%M"),
        ),
    ],
)
def test_csv_dialects_import_to_the_same_history(import_csv, text, options):
    assert import_csv(text, *options).code == 0
    frame = load_history()
    assert frame["output_tok_s"].tolist() == [1000.5, 990]
    assert frame["started"].dt.strftime("%m-%d %H").tolist() == ["02-01 00", "02-02 08"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column is named 'started'"),
        ("started,output_tok_s\n2026-02-01,1\n", "no column is named 'case'"),
        ("started,case,speed\n2026-02-01,chat,1\n", "no column is a metric"),
        ("started,case,output_tok_s\n", "no rows"),
        ("started,date,case,output_tok_s\n", "both map to started"),
        (VALID_CSV + "01/02/2026,chat,1\n", "old.csv:4: started: '01/02/2026'"),
        (VALID_CSV + "2999-01-01,chat,1\n", "in the future"),
        (VALID_CSV + '2026-02-03,chat,"1,234"\n', "old.csv:4: output_tok_s: '1,234'"),
        (VALID_CSV + "2026-02-03,chat,1,234\n", "old.csv:4: 4 cells under 3"),
        (VALID_CSV + "2026-02-03,chat,-5\n", "'-5' is not a number of 0 or more"),
        (VALID_CSV + "2026-02-03,,5\n", "the case is empty"),
        (VALID_CSV + "2026-02-01,chat,5\n", "different metrics for the same timestamp on line 2"),
    ],
)
def test_an_invalid_file_is_rejected_entirely_with_its_line_number(
    import_csv, tmp_path, text, message
):
    completed = import_csv(text)
    assert (completed.code, message in completed.err) == (2, True), completed.err
    assert not (tmp_path / "reports").exists()
