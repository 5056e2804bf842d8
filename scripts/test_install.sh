#!/usr/bin/env bash
# Installs the last commit from a built wheel and from a git URL, each in a new environment outside the checkout and
# without extras, and goes from training to an export there. Then it runs the README's own lines in a fresh clone.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
commit=$(git -C "$checkout" rev-parse HEAD)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH VIRTUAL_ENV
cd "$work"
python3 -m venv tools
tools/bin/pip install --quiet uv
uv=$work/tools/bin/uv
git clone --quiet "$checkout" source
"$uv" build --quiet --wheel source --out-dir dist
rm -rf source

use_the_kit() {
    local shapes=runs/demo/demo/shapes
    "$@" fit --config demo
    "$@" fit --config lora_2b --model.name_or_path runs/demo/demo/model --data.train $shapes/val.jsonl --trainer.max_steps 2
    "$@" export runs/lora-2b merged --merge > printed.txt
    grep --quiet "vllm serve merged" printed.txt
    echo '{"enum": ["round", "square"]}' > schema.json
    "$@" ask merged "What is it?" --image $shapes/val/0.png --json_schema schema.json --max_new_tokens 64 > printed.txt
    grep --quiet --extended-regexp '"(round|square)"' printed.txt
    "$@" recipes one_node.sbatch > printed.txt
    grep --quiet "^#SBATCH" printed.txt
}

for package in "$work"/dist/*.whl "git+file://$checkout@$commit"; do
    cd "$(mktemp -d -p "$work")"
    "$uv" venv --quiet --seed --python python3 venv
    "$uv" pip install --quiet --python venv "$package"
    use_the_kit venv/bin/vl-lightning
    with_zero=(--trainer.strategy deepspeed_stage_2 --trainer.default_root_dir runs/zero)
    if venv/bin/vl-lightning fit --config demo "${with_zero[@]}" 2> printed.txt; then
        echo "DeepSpeed ran without its extra." && exit 1
    fi
    grep --quiet "pip install 'deepspeed" printed.txt
    echo "$package works."
done

# The last environment has the dependencies already, which saves their download.
export VENV=$PWD/venv
git clone --quiet "$checkout" "$work/clone"
cd "$work/clone"
scripts/demo.sh
"$VENV/bin/pip" install --quiet .
"$VENV/bin/pip" install --quiet ".[deepspeed]"
cd "$work"
"$VENV/bin/python" -c "import deepspeed, vl_lightning; assert 'site-packages' in vl_lightning.__file__"
echo "A checkout works."
