#!/usr/bin/env bash
# Train on every host of a Cloud TPU slice. Run it from a checkout on your own machine:
#   launch/tpu_pod.sh NAME ZONE --config sft_v5p_128 --data /mnt/data/chats.jsonl --output gs://BUCKET/run
# Each host must find the data at that path. After a preemption, run it again to resume.
set -euo pipefail
(($# > 2)) || { echo "usage: $0 NAME ZONE TRAIN_FLAGS..." >&2; exit 2; }
name=$1 zone=$2
shift 2
on_every_host=(--zone "$zone" --worker all)

archive=$(mktemp)
trap 'rm -f "$archive"' EXIT
git archive --format tar --output "$archive" HEAD
gcloud compute tpus tpu-vm scp "$archive" "$name:omni_jax.tar" "${on_every_host[@]}"
gcloud compute tpus tpu-vm ssh "$name" "${on_every_host[@]}" --command "
  set -e
  mkdir -p omni_jax && tar -xf omni_jax.tar -C omni_jax && cd omni_jax
  python3 -m pip install --quiet --user uv
  python3 -m uv venv --quiet --clear
  python3 -m uv pip install --quiet --python .venv -c constraints.txt '.[tpu]'
  .venv/bin/python -m launch.train --hosts.detect true $(printf '%q ' "$@")"
