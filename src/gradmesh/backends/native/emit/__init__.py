"""From planned statements to LLVM's text."""
