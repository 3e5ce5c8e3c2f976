# Copy to .github/workflows/. It expects a requirements.txt that installs recipebench, and a list
# in test_lists/nightly.yml. Set the repository's Pages source to "GitHub Actions".
# The history is stored in the branch perf-history, which the first run creates.
name: Nightly performance

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      new_series:
        description: Let cases without history pass (the first night, new cases)
        type: boolean
        default: false

permissions:
  contents: read

env:
  HISTORY_REF: refs/heads/perf-history

defaults:
  run:
    shell: bash  # Sets pipefail.

# A run is compared with all earlier ones, so it waits until they are stored.
concurrency:
  group: nightly-performance

jobs:
  measure:
    runs-on: [self-hosted, linux]  # Add your GPU runner's label.
    timeout-minutes: 360
    outputs:
      # Artifacts persist across re-runs, so their names include the attempt number.
      attempt: ${{ steps.report.outputs.attempt }}
    steps:
      - uses: actions/checkout@v4

      - name: Install
        run: |
          python3 -m venv .venv
          .venv/bin/pip install -r requirements.txt

      - name: Restore the history
        env:
          NEW_SERIES: ${{ inputs.new_series }}
        run: |
          rm -rf reports
          mkdir reports
          history_commit=$(git ls-remote origin "$HISTORY_REF")
          if [ -n "$history_commit" ]; then
            git fetch --depth=1 origin "$HISTORY_REF"
            git archive FETCH_HEAD | tar -x -C reports
          elif [ "$NEW_SERIES" != true ]; then
            echo "::error::$HISTORY_REF does not exist. Restore it, or run with new_series."
            exit 1
          fi

      - name: Measure and gate
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          STRICT: ${{ !inputs.new_series && '--perf-strict' || '' }}
        run: |
          .venv/bin/pytest -m perf --test-list nightly.yml --perf-budget 330 \
            --junitxml junit.xml ${STRICT:+"$STRICT"}

      - name: Collect the reports and results
        id: report
        if: always() && hashFiles('reports/latest/report.html') != ''
        run: |
          cat reports/latest/report.md >> "$GITHUB_STEP_SUMMARY"
          mkdir "$RUNNER_TEMP/site" "$RUNNER_TEMP/results"
          cp reports/latest/report.html "$RUNNER_TEMP/site/index.html"
          cd reports
          run=$(readlink latest)
          cp --parents "$run"/run.json "$run"/index-*.msgpack "$run"/cases/*/result.json \
            "$RUNNER_TEMP/results"
          echo "attempt=$GITHUB_RUN_ATTEMPT" >> "$GITHUB_OUTPUT"

      - name: Upload the results
        if: always() && steps.report.outputs.attempt
        uses: actions/upload-artifact@v4
        with:
          name: results-${{ steps.report.outputs.attempt }}
          path: ${{ runner.temp }}/results

      - name: Upload the dashboard
        if: always() && steps.report.outputs.attempt
        uses: actions/upload-pages-artifact@v3
        with:
          name: dashboard-${{ steps.report.outputs.attempt }}
          path: ${{ runner.temp }}/site

      # Anyone can download the artifacts of a public repository.
      - name: Upload the engine logs and request records
        if: always() && steps.report.outputs.attempt && github.event.repository.private
        uses: actions/upload-artifact@v4
        with:
          name: run-${{ steps.report.outputs.attempt }}
          path: reports/latest/

  # A separate job, so that engines never run with write access. Other branches only compare.
  store:
    needs: measure
    if: >-
      always() && needs.measure.outputs.attempt &&
      (github.event_name == 'schedule' || github.ref_name == github.event.repository.default_branch)
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4

      - uses: actions/download-artifact@v4
        with:
          pattern: results-*
          merge-multiple: true
          path: ${{ runner.temp }}/results

      # The commit only adds files, and the push is rejected unless it extends the branch's tip.
      - name: Append to the history
        run: |
          git config user.name recipebench
          git config user.email recipebench@example.invalid
          for delay_s in 0 1 10 60; do
            sleep "$delay_s"
            parent=$(git fetch --depth=1 origin "$HISTORY_REF" && git rev-parse FETCH_HEAD) || true
            git read-tree "${parent:---empty}"
            git --work-tree="$RUNNER_TEMP/results" add --force --ignore-removal .
            tree=$(git write-tree)
            commit=$(git commit-tree ${parent:+-p "$parent"} -m "Add run $GITHUB_RUN_ID" "$tree")
            git push origin "${commit:?}:$HISTORY_REF" && exit 0
          done
          exit 1

  publish:
    needs: measure
    if: always() && needs.measure.outputs.attempt
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
    steps:
      - uses: actions/deploy-pages@v4
        with:
          artifact_name: dashboard-${{ needs.measure.outputs.attempt }}
