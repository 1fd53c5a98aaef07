"""Writing LLVM's text, and turning it into machine code."""
