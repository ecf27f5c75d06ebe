name: Newest releases

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      PYTEST_ADDOPTS: --ddp-timeline=timelines
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: .ci/tox -e newest
      - if: failure()
        uses: actions/upload-artifact@v7
        with:
          name: timelines
          path: timelines
          if-no-files-found: ignore
