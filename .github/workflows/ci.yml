name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    strategy:
      fail-fast: false
      matrix:
        command: [.ci/run, make test-long]
    env:
      # GitHub's runners keep their controllers on cgroup v2, so they cannot host a v1 node.
      TEST_CGROUPS: v2
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0} # the upgrade test builds a released commit
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
      # For Helm, and for the sysroot of `make release` and `make push`.
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /home/runner/.local/bin/micromamba
      - run: echo /home/runner/.local/bin >>"$GITHUB_PATH"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/gpuhotplug
          key: tools-${{ strategy.job-index }}-${{ hashFiles('Makefile', 'test/node/versions.sh') }}
      - run: ${{ matrix.command }}
