"""statebus beside its peers. Run ``python -m benchmarks``.

The method is in docs/reference/performance.md.

A benchmark is a public module here with ``run(tiny) -> rows``, and optionally ``TARGETS``. A row
has a ``work``, a ``subject``, a ``unit`` and its ``samples``, and a ``size`` if it lies on a curve.
A tiny run keeps the names of the works and shrinks them, so its figures mean nothing.
"""
