"""Writes the program as LLVM IR, and compiles it."""
