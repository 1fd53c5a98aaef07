"""Code that runs on each device, and talks to the others."""
