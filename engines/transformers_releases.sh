#!/usr/bin/env bash
# Checks assisted generation in older releases of transformers. See install.bash.
# Each release goes into a folder of its own, and borrows torch from the current environment.
source "$(dirname "$0")/install.bash"

install() {
    local folder="$engines/transformers-$1"
    [ -f "$folder/.installed" ] && return
    rm -rf "$folder"
    python -m pip install --quiet --disable-pip-version-check --no-deps --no-compile \
        --target "$folder" "transformers==$1" "tokenizers==$2" "huggingface_hub==0.36.0" \
        requests==2.32.5 urllib3==2.5.0 charset_normalizer==3.4.4 idna==3.11 certifi
    touch "$folder/.installed"
}

install 4.44.2 0.19.1
install 4.50.3 0.21.4
install 4.57.6 0.22.1

[ "${1:-}" = --install-only ] || python -m pytest engines/test_transformers_releases.py
