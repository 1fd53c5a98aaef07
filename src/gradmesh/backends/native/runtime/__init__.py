"""What running machine code needs from Python."""
