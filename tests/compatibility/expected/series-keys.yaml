base[osl:3]: {directory: base-osl-3-04da84cc, series: 8d0919771e6d922f, setup: 804672fa1407cbf0, workload: 22571082fc965340}
chat: {directory: chat-31e06f7d, series: 55142e8be28ab916, setup: 804672fa1407cbf0, workload: c41fa648c1cea45e}
closed-loop: {directory: closed-loop-cee27a24, series: f8b33c7c124fe55c, setup: 804672fa1407cbf0,
  workload: 280866c0bf4bc44f}
dataset: {directory: dataset-b277fd62, series: d5a85dc5057e684c, setup: 804672fa1407cbf0, workload: 1fcbd81c47a03d25}
duration: {directory: duration-caa79af4, series: 2e7ae912fc47ced2, setup: 804672fa1407cbf0, workload: 379c05e23a410073}
engine-options: {directory: engine-options-76edda58, series: bb49ad6f8e582a83, setup: 521e4847b07a9314,
  workload: 280866c0bf4bc44f}
fitted-buckets: {directory: fitted-buckets-99008080, series: 4077ab96b4127cf0, setup: 86e35cf174592a82,
  workload: 280866c0bf4bc44f}
gamma: {directory: gamma-be9d587d, series: 3e10d067e1e640a8, setup: 804672fa1407cbf0, workload: c2168ab444c51291}
latency: {directory: latency-3fdb7e87, series: d8bcb31e6d6cdad9, setup: 804672fa1407cbf0, workload: a0b92c5efbd3d510}
linear-buckets: {directory: linear-buckets-fb601863, series: 14a9118272c71ec3, setup: 5c4fa2fa3c3bf537,
  workload: 280866c0bf4bc44f}
mix: {directory: mix-2f907a6d, series: 4b04adc3faf7565b, setup: 804672fa1407cbf0, workload: 1705deae8da95baa}
normal-lengths: {directory: normal-lengths-bacd0b91, series: 7e348b525293fa2d, setup: 804672fa1407cbf0,
  workload: 9216311b65e0b62e}
open-loop: {directory: open-loop-5068f6f1, series: bad9da86021873d4, setup: 804672fa1407cbf0, workload: 19dbd6d59c74765f}
repeats: {directory: repeats-2d62ab6d, series: 8532928bf25e4b92, setup: 804672fa1407cbf0, workload: 280866c0bf4bc44f}
steady: {directory: steady-57e1f047, series: 5467bbc2d3021cf1, setup: e7afb0cb9806e92b, workload: 67d71f08275ba980}
sweep[isl:8-concurrency:1]: {directory: sweep-isl-8-concurrency-1-a0348e5f, series: ef8426a37ca2c1d8,
  setup: 804672fa1407cbf0, workload: 90d8c69db798d3d4}
trace: {directory: trace-eafe895e, series: 2cfd524c9870c1de, setup: 804672fa1407cbf0, workload: 478572868717ee93}
two-gpus: {directory: two-gpus-c9d12eaf, series: 13b2b23a8697a097, setup: 37ce877dd4dabfac, workload: 5ef8489e61170d78}
uniform-lengths: {directory: uniform-lengths-f463327f, series: 343e9f0f5070f06b, setup: 804672fa1407cbf0,
  workload: 4b3f7ab36761eb65}
