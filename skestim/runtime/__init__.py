"""What differs between devices: their abilities, and the way to them and back."""
