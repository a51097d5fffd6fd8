"""Flags, recipe and ZeRO JSON, resolved into one validated object."""
