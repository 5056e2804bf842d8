name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    container:
      image: python:3.11-bookworm
      options: --privileged --shm-size 2g  # the SLURM test makes a network namespace
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
