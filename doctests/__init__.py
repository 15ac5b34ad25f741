"""The gates that keep the reference true: examples, signatures, formulas and translations."""
