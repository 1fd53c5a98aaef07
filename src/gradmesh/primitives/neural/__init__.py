"""The operations of neural networks that would be slow or large as compositions."""
