"""What all optimizers share: reading their arguments, keeping their records, and checkpoints."""
