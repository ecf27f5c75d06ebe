name: CPU

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: cpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tox:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", env: oldest }
          - { python: "3.11", env: tests }
          - { python: "3.12", env: torch211 }
          - { python: "3.13", env: torch214 }
          - { python: "3.11", env: wandb022 }
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      PYTEST_ADDOPTS: --ddp-timeline=timelines
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: sudo .ci/install-launchers
      - run: .ci/tox -e "$TOX_ENVIRONMENT"
        env:
          TOX_ENVIRONMENT: ${{ matrix.env }}
      - name: Lint, the manual, old releases, other world sizes, spawned ranks, and the tests that need root
        if: matrix.env == 'tests'
        run: |
          .ci/lint
          .ci/tox -e docs
          .ci/tox -e tests -- --pyargs pytest_ddp.regressions --ddp-only-release='*'
          .ci/tox -e tests -- --pyargs pytest_ddp.regressions --ddp-world-size=3,4
          .ci/tox -e tests -- --thorough -m thorough -n 2
          sudo .tox/tests/bin/pytest tests/multinode
      - if: failure()
        uses: actions/upload-artifact@v7
        with:
          name: timelines-${{ matrix.env }}
          path: timelines
          if-no-files-found: ignore
