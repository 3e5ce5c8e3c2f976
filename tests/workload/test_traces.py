import json
from itertools import combinations

import pytest
from workload_models import (
    count_common_prefix,
    generate_requests,
    make_workload_generator,
    make_workload_recipe,
    write_jsonl,
)

from harness.errors import InputError
from harness.workload.lengths import compute_length_distributions

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + (
    "2023-11-16 23:59:59.5000000,1200,4\n2023-11-17 00:00:00,30,5\n2023-11-17 00:00:02.25,7,6\n"
)
MOONCAKE = [
    {"timestamp": 1000, "input_length": 1100, "output_length": 3, "hash_ids": [0, 1, 2]},
    {"timestamp": 1000, "input_length": 1500, "output_length": 4, "hash_ids": [0, 1, 3]},
    {"timestamp": 1500, "input_length": 600, "output_length": 5, "hash_ids": [0, 4]},
    {"timestamp": 3000, "input_length": 600, "output_length": 6, "hash_ids": [5, 1]},
    {"timestamp": 3000, "input_length": 600, "output_length": 7, "hash_ids": [5, 1]},
]


def get_schedule(requests):
    return [(request.due_s, len(request.prompt), request.output_tokens) for request in requests]


@pytest.fixture
def azure_file(tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text(AZURE)
    return path


@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        "\ufeff" + AZURE.replace("\n", "\r\n"),
        "sep=;\nMonday\n\n" + AZURE.replace(",", ";") + ";;\n",
        AZURE.replace("Tokens", " tokens"),
        AZURE.replace(",", "\t").lower(),
        AZURE.replace(",", ", ").replace("1200", "1200.0"),
        AZURE.replace("00:00:00,", "01:00:00+01:00,"),
    ],
)
def test_azure_trace_is_replayed_in_any_csv_dialect(dummy_model, azure_file, text):
    azure_file.write_bytes(text.encode())
    assert get_schedule(generate_requests(dummy_model, trace=azure_file)) == [
        (0, 1200, 4),
        (0.5, 30, 5),
        (2.75, 7, 6),
    ]


def test_trace_can_be_accelerated_and_truncated(dummy_model, azure_file):
    expected = [(0, 1200, 4), (0.25, 30, 5)]
    assert (
        get_schedule(generate_requests(dummy_model, trace=azure_file, trace_speed=2, duration_s=1))
        == expected
    )
    assert (
        get_schedule(
            generate_requests(dummy_model, trace=azure_file, trace_speed=2, num_requests=2)
        )
        == expected
    )
    assert (
        compute_length_distributions(
            make_workload_recipe("unused", trace=azure_file, num_requests=2)
        ).isl.min_length
        == 30
    )


@pytest.mark.parametrize("settings", [{"num_requests": 4}, {"duration_s": 10}])
def test_trace_is_never_cycled(azure_file, settings):
    with pytest.raises(InputError, match=r"contains 3 requests over 2\.75 s"):
        compute_length_distributions(make_workload_recipe("unused", trace=azure_file, **settings))


def test_hash_ids_become_shared_prefixes_within_a_round_only(dummy_model, tmp_path):
    generator = make_workload_generator(
        dummy_model, trace=write_jsonl(tmp_path / "t.jsonl", MOONCAKE)
    )
    requests = list(generator.build_round(0).generate_requests())
    assert get_schedule(requests) == [
        (0, 1100, 3), (0, 1500, 4), (0.5, 600, 5), (2, 600, 6), (2, 600, 7)
    ]  # fmt: skip
    prefix_lengths = {
        (i, j): length
        for (i, a), (j, b) in combinations(enumerate(requests), 2)
        if (length := count_common_prefix(a.prompt, b.prompt))
    }
    assert prefix_lengths == {(0, 1): 1024, (0, 2): 512, (1, 2): 512, (3, 4): 600}
    assert [request.shared_tokens for request in requests] == [1024, 1024, 512, 600, 600]
    other_requests = [
        *generator.build_warmup().generate_requests(),
        *generator.build_round(1).generate_requests(),
    ]
    assert {request.prompt[0] for request in requests}.isdisjoint(
        request.prompt[0] for request in other_requests
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header of a trace"),
        ("TIMESTAMP,ContextTokens\n", ":1: 0 columns are named GeneratedTokens"),
        (HEADER, "contains no requests"),
        (AZURE.replace("30,5", "30,-1"), r":3: GeneratedTokens.*'-1'"),
        (AZURE.replace("1200", "1,200"), ":2: 4 cells under 3"),
        (AZURE.replace("1200", '"1,200"'), ":2: ContextTokens.*'1,200'"),
        (AZURE.replace("1200", "1.000"), ":2: ContextTokens: '1.000'"),
        (AZURE.replace("00:00:00", "00:00"), ":3: TIMESTAMP"),
        (json.dumps(MOONCAKE[0] | {"hash_ids": list(range(50))}), ":1: hash_ids: 50 ids"),
        (json.dumps(MOONCAKE[0] | {"output_length": True}), ":1: output_length"),
        ('{"timestamp": 0}', ":1: .*input_length"),
        (json.dumps(MOONCAKE[0]) + '\n\n{"timestamp": ', ":3: .*truncated"),
    ],
)
def test_invalid_trace_is_rejected_with_its_line_number(azure_file, text, message):
    azure_file.write_text(text)
    with pytest.raises(InputError, match=message):
        compute_length_distributions(make_workload_recipe("unused", trace=azure_file))


def test_trace_above_the_line_limit_is_rejected_unless_truncated(azure_file):
    azure_file.write_text(AZURE + "x\n" * 10**7)
    with pytest.raises(InputError, match="limit of 10,000,000 lines"):
        compute_length_distributions(make_workload_recipe("unused", trace=azure_file))
    assert (
        compute_length_distributions(
            make_workload_recipe("unused", trace=azure_file, num_requests=3)
        ).isl.max_length
        == 1200
    )


def test_published_traces_are_replayed(dummy_model, reference_data):
    trace_directory = reference_data / "traces"
    azure_requests = generate_requests(
        dummy_model, trace=trace_directory / "azure_llm_2023_code_200.csv"
    )
    assert (len(azure_requests), get_schedule(azure_requests)[1]) == (200, (0.052, 3180, 8))

    path = trace_directory / "mooncake_conversation_200.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    replayed = zip(rows, generate_requests(dummy_model, trace=path), strict=True)
    for (a, first), (b, second) in combinations(replayed, 2):
        block_count = count_common_prefix(a["hash_ids"], b["hash_ids"])
        expected = min(512 * block_count, a["input_length"], b["input_length"])
        assert first.prompt[:expected] == second.prompt[:expected]
        assert first.prompt[expected : expected + 1] != second.prompt[expected : expected + 1]
