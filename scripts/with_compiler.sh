#!/usr/bin/env bash
# Run Python with an accelerator's compiler, and without the accelerator or a network. Linux only.
#
#   scripts/with_compiler.sh oldest|newest tpu|gpu|none [SCRIPT [ARGUMENT...]]
#
# `oldest` is the oldest jax that jaxft supports, and also sees the other packages in .venv. `newest` is the
# newest that it accepts on Python 3.12, alone. Each pair gets a virtual environment of its own,
# .venv-tpu-oldest and so on: 1 GB for tpu, 4 GB for gpu. `none` is that jax without a compiler.
#
# Without a script it only installs. It exits 69 if jax can be installed and the compiler cannot.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
  echo "$*" >&2
  exit 2
}

bounds=$(sed -n 's/^ *"jax\(>=[^"]*\)".*/\1/p' pyproject.toml)
oldest=${bounds%%,*}
case "${1:-}" in
  oldest) python=${PYTHON:-python3} version="==${oldest#>=}" ;;
  newest) python=$(scripts/python_3_12.sh) version=$bounds ;;
  *) fail "usage: $0 oldest|newest tpu|gpu|none [SCRIPT [ARGUMENT...]]" ;;
esac
case "${2:-}" in
  tpu) extra='[tpu]' ;;
  gpu) extra='[cuda13]' ;;
  none) extra='' ;;
  *) fail "usage: $0 oldest|newest tpu|gpu|none [SCRIPT [ARGUMENT...]]" ;;
esac
environment=.venv-$2-$1

[ -x "$environment/bin/python" ] || "$python" -m venv "$environment"
rm -f "$environment"/lib/python*/site-packages/project.pth  # Or pip would count on .venv's jax.
install() {
  "$environment/bin/python" -m pip install --constraint constraints.txt "$@" > "$environment/install.log" 2>&1
}
install --upgrade "jax$version" || fail "$(tail -n 30 "$environment/install.log")"
# Held to that very jax, or pip would go back to an older one whose compiler it can find.
installed=$("$environment/bin/python" -c 'import importlib.metadata as m; print(m.version("jax"))')
if ! install "jax$extra==$installed"; then
  tail -n 5 "$environment/install.log" >&2
  echo "The $2 compiler of jax $installed cannot be installed." >&2
  exit 69
fi
if [ "$1" = oldest ]; then
  packages=$("$environment/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  echo "${packages/$environment/.venv}" > "$packages/project.pth"
fi
[ $# -gt 2 ] || exit 0

# libtpu queries a cloud metadata address by default. These turn that off, and the namespace makes sure.
export JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 ALLOW_MULTIPLE_LIBTPU_LOAD=1
export TPU_ACCELERATOR_TYPE=v5litepod-4 TPU_WORKER_HOSTNAMES=localhost PYTHONPATH=.
isolate=(unshare --net)
"${isolate[@]}" true 2> /dev/null || isolate+=(--map-root-user)
"${isolate[@]}" true || fail "Cannot make a network namespace, and libtpu is not run without one."
PATH=$PATH:/usr/sbin:/sbin exec "${isolate[@]}" sh -c 'ip link set lo up && exec "$@"' sh \
  "$environment/bin/python" "${@:3}"
