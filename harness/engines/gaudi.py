"""The plan's buckets in vllm-gaudi's terms: (batch, query tokens, context blocks)."""

import ast
import re
from typing import NamedTuple

from harness.engines.adapter import DIRECTORY_PLACEHOLDER, parse_last_match
from harness.engines.translation import Flags
from harness.errors import InputError
from harness.planning.gaudi_buckets import compute_model_length, count_blocks
from harness.planning.plan import GAUDI_BLOCK_SIZE, BucketPlan, GaudiBucket, Plan

_BUCKETS_FILE = "buckets.txt"
_BUCKET_MISS = re.compile(
    r"(?:Prompt|Decode) bucket for .* was not prepared.*"
    r"|Configuration: .* was not warmed-up!"
    r"|Fallback ctx .* exceeds max prepared.*"
)


class LaunchOverrides(NamedTuple):
    flags: Flags
    env: dict[str, str]
    files: dict[str, str]


def list_bucket_shapes(plan: Plan, buckets: BucketPlan) -> dict[str, list[GaudiBucket]]:
    """Return, for each phase, the shapes that the engine should log."""
    decode = {
        (batch, 1, batch * count_blocks(min(seq, plan.max_seq_len)))
        for batch, seq in buckets.decode
    }
    return {"prompt": list(buckets.gaudi_prompt_buckets), "decode": sorted(decode)}


def build_bucket_overrides(plan: Plan, buckets: BucketPlan) -> LaunchOverrides:
    block_size = plan.options.kv_cache_config.tokens_per_block
    if block_size not in (None, GAUDI_BLOCK_SIZE):
        field = plan.get_field_path("kv_cache_config.tokens_per_block")
        raise InputError(
            f"{field} is {block_size}, but Gaudi buckets are planned in blocks of "
            f"{GAUDI_BLOCK_SIZE} tokens. Remove it.",
            field,
        )
    prompt, decode = list_bucket_shapes(plan, buckets).values()
    flags: Flags = {
        "max-num-seqs": plan.max_batch_size,
        "max-num-batched-tokens": plan.max_num_tokens,
        "max-model-len": compute_model_length(plan.max_seq_len, plan.max_num_tokens),
        "block-size": GAUDI_BLOCK_SIZE,
    }
    env = {
        "VLLM_BUCKETING_FROM_FILE": f"{DIRECTORY_PLACEHOLDER}/{_BUCKETS_FILE}",
        "VLLM_PROMPT_BS_BUCKET_MAX": str(max(batch for batch, _, _ in prompt)),
        # Contiguous paged attention looks up the highest block id, which a plan cannot predict.
        "VLLM_CONTIGUOUS_PA": "false",
    }
    text = "".join(f"{shape}\n" for shape in prompt + decode)
    return LaunchOverrides(flags, env, {_BUCKETS_FILE: text})


def parse_logged_buckets(log: str) -> dict[str, list[list[int]]]:
    buckets = {}
    for phase in ("prompt", "decode"):
        pattern = rf"Generated \d+ {phase} buckets \[bs, query, num_blocks\]: (\[[\d(), ]*\])"
        if (shapes := parse_last_match(pattern, log, ast.literal_eval)) is not None:
            buckets[f"hpu_{phase}_buckets"] = [list(shape) for shape in shapes]
    return buckets


def find_bucket_misses(log: str) -> list[str]:
    if not (misses := _BUCKET_MISS.findall(log)):
        return []
    return [
        f"The engine left its buckets while it was measured, and logged {misses[0]!r} "
        f"(lines of that kind: {len(misses)}). Widen the recipe's buckets."
    ]
