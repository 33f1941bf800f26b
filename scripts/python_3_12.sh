#!/usr/bin/env bash
# Print a Python 3.12, which the newest jax needs.
set -euo pipefail

candidates=(python3.12)
if command -v pyenv > /dev/null; then
  candidates+=("$(pyenv root)"/versions/3.12*/bin/python)
fi
for candidate in "${candidates[@]}"; do
  # A pyenv shim is on PATH even when it cannot run.
  if "$candidate" -c '' 2> /dev/null; then
    echo "$candidate"
    exit
  fi
done
echo "The newest jax needs Python 3.12, which is neither on PATH nor installed with pyenv." >&2
exit 2
