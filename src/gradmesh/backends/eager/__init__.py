"""Running operations at once."""
