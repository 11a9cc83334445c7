"""Device support: capabilities, transfers, precision, random generators and interrupts."""
