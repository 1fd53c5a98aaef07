"""From a program on whole arrays to one for each device."""
