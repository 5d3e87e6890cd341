"""Compiling, threads, devices and hosts."""
