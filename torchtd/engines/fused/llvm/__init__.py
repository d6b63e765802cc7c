"""Stage 3: write the program as LLVM IR, and compile it."""
