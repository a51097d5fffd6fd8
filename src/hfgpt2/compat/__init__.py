"""Workarounds for libraries' faults, and uses of their private names.

Each has a test in tests/compat that fails once it is no longer needed.
"""
