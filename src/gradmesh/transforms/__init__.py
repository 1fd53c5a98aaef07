"""Functions from programs to programs."""
