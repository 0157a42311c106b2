name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the gates time an earlier commit
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - name: Lint, tests and gates
        run: python3 -m venv .venv && .venv/bin/pip install -q tox && .venv/bin/tox
      - name: A report on the embedded dataset
        if: ${{ !cancelled() }}
        run: .tox/shared/bin/python -m bench run --models mlp,cnn --dataset digits --out reports/ci
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: |
            reports/ci/report.html
            reports/ci/results.json
            reports/ci/*.csv

  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120 # each worker is spawned, and imports torch anew
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: python -m pip install -q -e ".[dev]"
      - run: python -m pytest --ignore=tests/perf

  lowest-versions:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: python3 -m venv .venv && .venv/bin/pip install -q tox && .venv/bin/tox -e lowest
