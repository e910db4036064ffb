#!/bin/sh
# Usage: create-venv.sh [PYTHON_COMMAND...]
# Ensures that ./.venv has pip and the Python version of PYTHON_COMMAND, or else that of
# ./.python-version. The Makefile runs this.
set -eu

required_version=$(cat .python-version)
project_directory=$(pwd)

exit_with_error() {
    echo "$1 Install Python $required_version, then run: make PYTHON=/path/to/python$required_version" >&2
    exit 2
}

# Prints nothing for a command that fails, such as a pyenv shim without its interpreter.
get_version() {
    "$@" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null || true
}

find_uv() {
    if uv --version >/dev/null 2>&1; then
        echo uv
        return
    fi
    if ! .uv/bin/uv --version >/dev/null 2>&1; then
        echo "Installing uv into .uv." >&2
        # In the project directory, pyenv's python3 fails when .python-version is not installed.
        (cd / && python3 -m venv --clear "$project_directory/.uv") >&2 || return
        .uv/bin/python -m pip install --quiet --only-binary :all: uv >&2 || return
    fi
    echo .uv/bin/uv
}

find_interpreter() {
    for candidate in "python$required_version" python3; do
        if [ "$(get_version "$candidate")" = "$required_version" ]; then
            echo "$candidate"
            return
        fi
    done
    echo "Python $required_version is not on PATH. Getting it with uv." >&2
    uv=$(find_uv) || return
    "$uv" python find --system --no-project "$required_version" 2>/dev/null && return
    "$uv" python install --no-bin "$required_version" >&2 || return
    "$uv" python find --system --no-project "$required_version"
}

expected_version=$required_version
if [ $# -gt 0 ]; then
    expected_version=$(get_version "$@")
    [ -n "$expected_version" ] || exit_with_error "PYTHON=$* does not run."
    "$@" -c "import sys; sys.exit(sys.version_info < tuple(map(int, '$required_version'.split('.'))))" ||
        exit_with_error "PYTHON=$* is Python $expected_version; vidground needs $required_version or later."
fi

venv_version=$(get_version .venv/bin/python)
if [ "$venv_version" = "$expected_version" ]; then
    .venv/bin/python -m pip --version >/dev/null 2>&1 && exit
    .venv/bin/python -m ensurepip --default-pip ||
        exit_with_error "Cannot install pip into .venv: its Python has no working ensurepip module."
    exit
fi

if [ $# -eq 0 ]; then
    interpreter=$(find_interpreter) || exit_with_error "Cannot get Python $required_version with uv."
    set -- "$interpreter"
fi
"$@" -c 'import ensurepip, venv' 2>/dev/null ||
    exit_with_error "$* has no ensurepip module (on Debian and Ubuntu: python$expected_version-venv)."

# The old environment may hold packages that the user added, so it is renamed and never deleted.
if [ -e .venv ] || [ -L .venv ]; then
    backup_directory=.venv.old-$(date +%Y%m%d-%H%M%S)
    mv .venv "$backup_directory"
    echo ".venv had ${venv_version:+Python }${venv_version:-no working Python}, not Python $expected_version." \
        "It is now $backup_directory, which you can delete." >&2
fi
"$@" -m venv .venv
