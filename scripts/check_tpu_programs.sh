#!/usr/bin/env bash
# Compile the kernels and the training step for TPUs, on the oldest and the newest jax.
#
# Where the compiler cannot be installed, and only there, they are lowered with plain jax instead, and the last
# line says so. Any other failure fails.
set -euo pipefail
cd "$(dirname "$0")/.."
run=scripts/with_compiler.sh

declare -A compiler
missing=()
for age in oldest newest; do
  status=0
  $run $age tpu || status=$?
  case $status in
    0) compiler[$age]=tpu ;;
    69) compiler[$age]=none missing+=("$age") ;;
    *) exit $status ;;
  esac
done

kernels() {
  local options=()
  [ "${compiler[$1]}" = tpu ] || options=(--lower-only)
  $run "$1" "${compiler[$1]}" scripts/compile_attention.py v4 v5e v6e cuda "${options[@]}"
}

kernels newest &
newest=$!
kernels oldest
wait $newest
if [ "${compiler[oldest]}" = tpu ]; then step=compiled_for_tpu.py; else step=test_lowering.py; fi
XLA_FLAGS= $run oldest "${compiler[oldest]}" -m pytest "tests/commands/$step"

for age in "${missing[@]}"; do
  echo "NOT COMPILED for a TPU on the $age jax: libtpu could not be installed, so the programs were only lowered."
done
