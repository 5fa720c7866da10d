import sys

from benchmarks import environment, options

chosen = options.parse(sys.argv[1:])
environment.enter(with_mysql="surfaces" in chosen.parts and "mariadb" in chosen.databases)

from benchmarks.running import run  # noqa: E402 (needs the benchmarks' own environment)

run(chosen)
