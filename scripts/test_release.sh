#!/usr/bin/env bash
# Runs the tests that CI leaves out: real servers, published weights, long runs, and the rarer strategies.
exec "$(dirname "$0")/test.sh" -m release "$@"
