#!/usr/bin/env bash
# Installs the last commit from a built wheel and from a git URL, each in a new environment outside the checkout,
# and runs the demo and a recipe there.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
python3 -m venv tools
tools/bin/pip install --quiet uv
git clone --quiet "$checkout" source
tools/bin/uv build --quiet --wheel source --out-dir dist
rm -rf source
for package in "$work"/dist/*.whl "git+file://$checkout"; do
    cd "$(mktemp -d -p "$work")"
    "$work/tools/bin/uv" venv --quiet --python python3 venv
    "$work/tools/bin/uv" pip install --quiet --python venv "$package"
    venv/bin/vl-lightning fit --config demo
    venv/bin/vl-lightning fit --config lora_2b --model.name_or_path runs/demo/demo/model \
        --data.train runs/demo/demo/shapes/val.jsonl --trainer.max_steps 2
    venv/bin/vl-lightning ask runs/demo "What is it?" --image runs/demo/demo/shapes/val/0.png
    venv/bin/vl-lightning recipes one_node.sbatch | grep --quiet "^#SBATCH"
    echo "$package works."
done
