"""One record per primitive operation, and the helpers that rules build on."""
