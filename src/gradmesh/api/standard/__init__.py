"""The array API standard and its extensions, a module for each chapter."""
