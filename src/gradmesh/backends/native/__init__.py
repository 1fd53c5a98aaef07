"""The native backend: machine code for each device's thread, generated through llvmlite."""
