name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  nox:
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: linters and tests
            sessions: ""
          - name: oldest torch and transformers
            sessions: -s oldest
          - name: selective installs
            sessions: -s installs
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # the checkout is installed from by git URL
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
      - run: uv run nox ${{ matrix.sessions }}
