# Sourced by the other scripts: makes .venv if need be, and installs this checkout into it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# install_checkout [EXTRAS] [MORE PACKAGES...]
install_checkout() {
  [ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
  export PATH="$PWD/.venv/bin:$PATH"
  echo "Installing into .venv; the first time, this fetches torch." >&2
  pip install --quiet --disable-pip-version-check "torch>=2.11,<2.17" "${@:2}" --editable ".${1:+[$1]}"
}
