"""From collectives to barriers and messages."""
