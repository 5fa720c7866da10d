# A private MySQL 8.4 on loopback. Debian packages only MariaDB, so it comes from conda-forge.

: "${MYSQL_PREFIX:=$PWD/.venv-mysql8.4}"

install_mysql() {
    [[ -x $MYSQL_PREFIX/bin/mysqld && -x $MYSQL_PREFIX/bin/mysql ]] && return
    if ! command -v micromamba >/dev/null; then
        echo "MySQL 8.4 is needed. Install micromamba, or set MYSQL_PREFIX to an installation." >&2
        return 1
    fi
    micromamba create --yes --quiet --prefix "$MYSQL_PREFIX" --channel conda-forge \
        mysql-server=8.4 mysql-client=8.4
}

# Sets MYSQL_URL. Call stop_mysql afterwards, even if this fails.
start_mysql() {
    local port deadline=$((SECONDS + 120))
    mysql_folder=$(mktemp --directory) || return
    port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
    # Without --no-defaults it would read MariaDB's files. The data need not survive a power cut.
    local server=(
        "$MYSQL_PREFIX/bin/mysqld" --no-defaults --user="$(id --user --name)"
        --datadir="$mysql_folder/data" --log-error="$mysql_folder/log"
        --skip-log-bin --innodb-flush-log-at-trx-commit=0 --innodb-flush-method=nosync
        # MySQL's own default. This build was compiled with utf8mb3.
        --character-set-server=utf8mb4 --collation-server=utf8mb4_0900_ai_ci
    )
    if "${server[@]}" --initialize-insecure; then
        "${server[@]}" --bind-address=127.0.0.1 --port="$port" --mysqlx=OFF \
            --socket="$mysql_folder/socket" --pid-file="$mysql_folder/pid" &
        mysql_pid=$!
        while kill -0 "$mysql_pid" 2>/dev/null && ((SECONDS < deadline)); do
            if "$MYSQL_PREFIX/bin/mysql" --no-defaults --socket="$mysql_folder/socket" --user=root \
                --execute="CREATE DATABASE test" 2>/dev/null; then
                MYSQL_URL=mysql://root@127.0.0.1:$port/test
                return 0
            fi
            sleep 0.5
        done
    fi
    cat "$mysql_folder/log" >&2
    return 1
}

stop_mysql() {
    if [[ ${mysql_pid:-} ]]; then
        kill "$mysql_pid" 2>/dev/null || true
        wait "$mysql_pid" || true
    fi
    [[ -z ${mysql_folder:-} ]] || rm --recursive --force "$mysql_folder"
    unset mysql_pid mysql_folder
}
