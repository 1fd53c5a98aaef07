"""The public functions, and the array type that they work on."""
