"""Special functions and random draws, with formulas that every backend shares."""
