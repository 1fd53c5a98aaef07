"""Forward and reverse differentiation."""
