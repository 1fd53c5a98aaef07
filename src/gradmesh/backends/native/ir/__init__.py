"""The statements between a device's program and its machine code."""
