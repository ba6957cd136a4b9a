#!/usr/bin/env bash
# Installs the committed rbpipe from a wheel and from a git URL, each into a fresh environment,
# and uses it from an empty folder.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

git clone --quiet "$repo" "$work/clone"
"$repo/.venv/bin/python" -m build --wheel --outdir "$work/dist" "$work/clone" > /dev/null

for source in "$work"/dist/*.whl "git+file://$work/clone"; do
  echo "== $source"
  rm -rf "$work/venv" "$work/empty"
  "${PYTHON:-python3}" -m venv "$work/venv"
  "$work/venv/bin/pip" install --quiet -c "$repo/constraints.txt" "$source"
  mkdir "$work/empty"
  (
    cd "$work/empty"
    export PATH="$work/venv/bin:$PATH" XDG_CACHE_HOME="$work/empty/cache"
    rbpipe demo --trainer.enable_progress_bar false | tee demo.txt
    grep -q "return" demo.txt
    find . -name '*.png' | grep .
    python - <<'PY'
import numpy as np

observations = np.random.default_rng(0).normal(size=(1000, 4)).astype("float32")
np.savez(
    "steps.npz",
    observations=observations,
    next_observations=observations,
    actions=(observations[:, 2] > 0).astype("int64"),
    rewards=np.ones(1000),
    terminals=np.arange(1000) % 50 == 49,
    timeouts=np.zeros(1000, bool),
)
PY
    rbpipe inspect steps.npz
    cp "$work/clone/configs/bc_cartpole.yaml" mine.yaml
    rbpipe fit --config mine.yaml --data.dataset steps.npz --trainer.max_epochs 1
  )
done
echo "Both installs work."
