"""What a training step will need, from the compiler and without the hardware."""
