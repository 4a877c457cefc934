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
          - name: runs of the first release
            sessions: -s upgrades
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # `installs` installs by git URL, and `upgrades` needs an old commit
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
      - run: uv run nox ${{ matrix.sessions }}
