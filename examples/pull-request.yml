# Copy to .github/workflows/ in an engine's repository. It expects a requirements.txt that installs
# recipebench, and a list in test_lists/pull-request.yml. Adapt the build and the two commands.
#
# A pull request from a fork is measured only when a maintainer adds the label "benchmark", which
# approves that commit alone. It gets no secret and a read-only token, so its report is in the step
# summary instead of a comment. Do not change the trigger to pull_request_target.
#
# A fork can also edit this file or add a workflow. In Settings > Actions > General, require
# approval for all external contributors, and use an ephemeral runner that holds no credentials.
name: Pull request performance

on:
  pull_request:
    types: [opened, reopened, synchronize, labeled]

permissions:
  contents: read

defaults:
  run:
    shell: bash  # Sets pipefail.

jobs:
  measure:
    if: >-
      (github.event.action == 'labeled' && github.event.label.name == 'benchmark') ||
      (github.event.action != 'labeled' &&
      github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, linux]  # Add your GPU runner's label.
    timeout-minutes: 180
    # On the job, so that an unrelated label does not cancel a measurement.
    concurrency:
      group: pull-request-performance-${{ github.event.pull_request.number }}
      cancel-in-progress: true
    outputs:
      # Artifacts persist across re-runs, so their names include the attempt number.
      attempt: ${{ steps.report.outputs.attempt }}
    steps:
      # This is the head merged into the base, so the two sides differ by the pull request alone.
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2
          persist-credentials: false

      - name: Check out both sides
        env:
          HEAD_SHA: ${{ github.event.pull_request.head.sha }}
        run: |
          if [ "$(git rev-parse HEAD^2)" != "$HEAD_SHA" ]; then
            echo "::error::The merge commit is not that of $HEAD_SHA. Push or add the label again."
            exit 1
          fi
          git worktree add --force --detach "$RUNNER_TEMP/base" HEAD^1
          git worktree add --force --detach "$RUNNER_TEMP/head" HEAD

      - name: Install and build
        run: |
          python3 -m venv .venv
          .venv/bin/pip install -r requirements.txt
          for side in base head; do
            python3 -m venv "$RUNNER_TEMP/$side/.venv"
            "$RUNNER_TEMP/$side/.venv/bin/pip" install "$RUNNER_TEMP/$side"
          done

      # Add --perf-strict to fail an undecided case.
      - name: Compare
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: |
          .venv/bin/pytest -m perf --test-list pull-request.yml --perf-budget 90 \
            --perf-baseline "$RUNNER_TEMP/base/.venv/bin/vllm" \
            --perf-candidate "$RUNNER_TEMP/head/.venv/bin/vllm" \
            --perf-out "$RUNNER_TEMP/reports"

      # Without a run, a notice replaces the comment on the previous commit.
      - name: Collect the reports and results
        id: report
        if: ${{ !cancelled() }}
        run: |
          cd "$RUNNER_TEMP"
          mkdir results
          if [ -f reports/latest/report.md ]; then
            (cd reports/latest && find . -type f \( -name 'report.*' -o -name summary.csv \
              -o -name run.json -o -name state.json -o -name result.json \) \
              -exec cp --parents -t "$RUNNER_TEMP/results" {} +)
          else
            echo "## Failed: no report was written" > results/report.md
          fi
          cat results/report.md >> "$GITHUB_STEP_SUMMARY"
          echo "attempt=$GITHUB_RUN_ATTEMPT" >> "$GITHUB_OUTPUT"

      - name: Upload the reports and results
        if: always() && steps.report.outputs.attempt
        uses: actions/upload-artifact@v4
        with:
          name: results-${{ steps.report.outputs.attempt }}
          path: ${{ runner.temp }}/results

      # Anyone can download the artifacts of a public repository.
      - name: Upload the engine logs and request records
        if: always() && steps.report.outputs.attempt && github.event.repository.private
        uses: actions/upload-artifact@v4
        with:
          name: run-${{ steps.report.outputs.attempt }}
          path: ${{ runner.temp }}/reports/latest/

  # A separate job without a checkout, so that the pull request's code never runs with write access.
  comment:
    needs: measure
    if: >-
      !cancelled() && needs.measure.outputs.attempt &&
      github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: results-${{ needs.measure.outputs.attempt }}
          path: ${{ runner.temp }}/results

      - name: Post or update the comment
        env:
          GH_TOKEN: ${{ github.token }}
          HEAD_SHA: ${{ github.event.pull_request.head.sha }}
          NUMBER: ${{ github.event.pull_request.number }}
          MARKER: <!-- recipebench -->
        run: |
          cd "$RUNNER_TEMP"
          run_url=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID
          {
            echo "$MARKER"
            cat results/report.md
            printf '\nMeasured at %s. [Logs and report.html](%s)\n' "$HEAD_SHA" "$run_url"
          } > comment.md
          issues=repos/$GITHUB_REPOSITORY/issues
          comment_id=$(gh api --paginate "$issues/$NUMBER/comments" --jq '.[]
            | select(.user.login == "github-actions[bot]" and (.body | startswith(env.MARKER)))
            | .id' | tail -n 1)
          if [ -n "$comment_id" ]; then
            gh api --silent --method PATCH "$issues/comments/$comment_id" --field body=@comment.md
          else
            gh api --silent --method POST "$issues/$NUMBER/comments" --field body=@comment.md
          fi
