# What the install scripts share. Each is run with the project's environment on PATH, installs under
# $LOSSCHECK_ENGINES (.engines), and then runs its tests. With --install-only, it stops before them.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

engines=$(realpath -m "${LOSSCHECK_ENGINES:-.engines}")

refuse() { echo "$0 cannot install here: $1" >&2; exit 2; }

# from_conda FOLDER PACKAGE
from_conda() {
  [ "$(cat "$1/installed" 2>/dev/null)" = "$2" ] && return
  command -v micromamba >/dev/null || refuse "it needs micromamba on PATH, for conda-forge's $2."
  rm -rf "$1"
  micromamba create --quiet --yes --prefix "$1" --override-channels --channel conda-forge "$2"
  echo "$2" >"$1/installed"
}

# from_pypi FOLDER REQUIREMENTS: a virtual environment with exactly the packages listed.
from_pypi() {
  cmp -s "$2" "$1/requirements.txt" && return
  python -m venv --without-pip "$1"
  python -m pip --python "$1/bin/python" install --quiet --disable-pip-version-check \
    --no-compile --no-deps --requirement "$2"
  cp "$2" "$1/requirements.txt"
}

# borrow_packages FOLDER: the project's own packages, torch among them, show through.
borrow_packages() {
  local packages='import sysconfig; print(sysconfig.get_path("purelib"))'
  echo "import site; site.addsitedir('$(python -c "$packages")')" \
    >"$("$1/bin/python" -c "$packages")/project.pth"
}
