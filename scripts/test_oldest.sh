#!/usr/bin/env bash
# Runs the demo, and the quick tests of what we assume of libraries, on Python 3.12 with every dependency at the floor
# that pyproject.toml gives it. The table in docs/architecture.md names those tests.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=$PWD/.venv-oldest
python3 -m venv "$venv/tools"
"$venv/tools/bin/pip" install --quiet uv
# uv finds a 3.12 on the PATH or among pyenv's, and else downloads one.
python=$(ls -d "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python 2> /dev/null | tail -1 || true)
"$venv/tools/bin/uv" venv --quiet --allow-existing --python "${python:-3.12}" "$venv"
"$venv/tools/bin/uv" pip install --quiet --python "$venv" --resolution lowest-direct --extra dev -r pyproject.toml -e .
export PATH="$venv/bin:$PATH"
vl-lightning fit --config demo --trainer.default_root_dir "$(mktemp -d)"
names=$(sed -n '/^## What is assumed of libraries/,/^## Tests/p' docs/architecture.md | grep -o 'test_[a-z_*]*\.py' | sort -u)
files=$(set -f; for name in $names; do find tests -name "$name"; done | sort -u)
exec pytest --quiet --numprocesses 2 --dist loadfile -m "not slow and not release" $files "$@"
