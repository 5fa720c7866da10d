"""A seeded chaos run: real beat and workers on private servers, faults, a witness and a checker.

The seed fixes the calls, and which fault comes after which call. It cannot fix how the operating
system interleaves the processes, so a failing run leaves its evidence behind.
"""
