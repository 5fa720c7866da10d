"""Benchmarks on real workers and servers. `python -m benchmarks --help` lists the parts.

Each part is a package with `measure(options)`, which returns raw figures that JSON can hold, and
`report(figures)`, which returns Markdown.
"""
