"""Random bits, orders and weighted draws."""
