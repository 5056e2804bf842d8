#!/usr/bin/env bash
# Installs what the tests need, then runs ruff, mypy and pytest. --quick leaves out the slow tests.
# Real servers and long runs are left to test_release.sh.
EXTRAS="[dev]" source "$(dirname "$0")/setup.sh"
cd "$checkout"
if [ "${1:-}" = --quick ]; then
    set -- -m "not slow and not release" "${@:2}"
elif [ "$(id -u)" = 0 ] && command -v apt-get > /dev/null && ! command -v chromium > /dev/null; then
    # For the report's browser test, which is skipped without it.
    apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends chromium > /dev/null
fi
ruff check
ruff format --check --quiet
mypy
# xdist would run files of few tests last, where one long test leaves the other worker idle.
exec pytest --quiet --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not release" "$@"
