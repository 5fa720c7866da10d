# What .ci/run needs on the machine. Each function does nothing when its work is already done.

install_system_packages() {
    local package missing=()
    for package in build-essential chromium chromium-driver git libmariadb-dev \
        mariadb-client mariadb-server pgbouncer pkg-config postgresql prometheus redis-server; do
        [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    if ((${#missing[@]})); then
        apt-get update --quiet
        DEBIAN_FRONTEND=noninteractive apt-get install --yes --quiet --no-install-recommends "${missing[@]}"
    fi
}

# Prints the path of that Python version, and installs it if the machine has none.
find_python() {
    local version=$1 prefix=$PWD/.venv-python$1 show='import sys; print(sys.executable)'
    "python$version" -c "$show" 2>/dev/null && return
    PYENV_VERSION=$(pyenv latest "$version" 2>/dev/null) "python$version" -c "$show" 2>/dev/null && return
    uv python find --system "$version" 2>/dev/null && return
    if command -v micromamba >/dev/null; then
        [[ -x $prefix/bin/python ]] ||
            micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "python=$version" >&2
        "$prefix/bin/python" -c "$show"
    elif command -v uv >/dev/null; then
        uv python install "$version" >&2 && uv python find --system "$version"
    else
        echo "Python $version is needed. Install it, or micromamba or uv." >&2
        return 1
    fi
}

install_environment() {
    local version=$1 venv=$2 lock=$3 python
    python=$(find_python "$version")
    # Whatever an earlier run left, the versions are the lock's.
    make --always-make env PYTHON="$python" VENV="$venv" LOCK="$lock"
    "$venv/bin/python" -m pip install --quiet --no-deps --requirement requirements/mysql.txt
    "$venv/bin/python" -m pip check
}
