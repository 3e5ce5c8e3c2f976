"""Compare the embedded engine with `transformers serve --continuous-batching`, on the CPU.

Both run sequentially with the same thread count, dtype, lengths and client. The target is twice the
output throughput.
"""

import argparse
import os
import sys

from commands import measure_recipe

TARGET_SPEEDUP = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    defaults = {"threads": 1, "isl": 128, "osl": 64, "concurrency": 8, "waves": 2}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    recipe = {
        "scenario": {
            "model": options.model,
            "target_isl": options.isl,
            "target_osl": options.osl,
            "target_concurrency": options.concurrency,
        },
        "benchmark": {"num_requests": options.waves * options.concurrency, "prompts": "text"},
        "env": {"OMP_NUM_THREADS": str(options.threads)},
        "llm_api_options": {"dtype": options.dtype},
        "engine_options": {"transformers": {"cb-block-size": 32, "cb-max-batch-tokens": 512}},
    }
    throughputs = []
    for engine in ("embedded", "transformers"):
        row = measure_recipe(recipe | {"engine": engine})
        tok_s, ttft, tpot = (float(row[k]) for k in ("output_tok_s", "ttft_ms_p50", "tpot_ms_p50"))
        latencies = f"TTFT {ttft:5.0f} ms  TPOT {tpot:5.1f} ms"
        print(f"{engine:13}{tok_s:7.1f} tok/s  {latencies}", flush=True)
        throughputs.append(tok_s)
    speedup = throughputs[0] / throughputs[1]
    verdict = "met" if speedup >= TARGET_SPEEDUP else "MISSED"
    print(f"ratio {speedup:.2f}, target {TARGET_SPEEDUP}: {verdict}")
    sys.exit(speedup < TARGET_SPEEDUP)


if __name__ == "__main__":
    main()
