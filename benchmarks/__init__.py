"""Benchmarks. See docs/guarantees/performance.md."""
