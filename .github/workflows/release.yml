name: Release

# A tag such as bridge-omni-v0.2.0 publishes that one package.
on:
  push:
    tags: ["bridge-*-v*"]

permissions:
  contents: read

jobs:
  tests:
    uses: ./.github/workflows/tests.yml

  slow:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
      - run: uv run nox -s slow models

  bf16:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
      - run: uv run nox -s tests -- --precision=bf16

  build:
    needs: [tests, slow, bf16]
    runs-on: ubuntu-latest
    outputs:
      package: ${{ steps.build.outputs.package }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          enable-cache: false
      - id: build
        run: |
          package="${GITHUB_REF_NAME%-v*}"
          uv run nox -s bump -- "$package" "${GITHUB_REF_NAME##*-v}" --check
          echo "package=$package" >> "$GITHUB_OUTPUT"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/

  publish:
    needs: build
    runs-on: ubuntu-latest
    environment: ${{ needs.build.outputs.package }}
    permissions:
      id-token: write # trusted publishing: there is no token to store
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist/
      - uses: pypa/gh-action-pypi-publish@release/v1
