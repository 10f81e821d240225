# The other scripts in this folder source this one.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
PATH="${ANYATTN_VENV:-$PWD/build/venv}/bin:$PATH"
export ANYATTN_PIPELINE_CACHE=${ANYATTN_PIPELINE_CACHE:-0} # Checks leave nothing in the home folder.

# Installs the Debian packages that are missing.
apt_install() {
  if dpkg --status "$@" >/dev/null 2>&1; then return; fi
  if ((EUID != 0)); then
    echo "Some packages are missing. Install them with: sudo apt-get install $*" >&2
    exit 1
  fi
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
}
