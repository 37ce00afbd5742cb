"""What ucm is compared with. Each reader returns the seconds that one cold read of all took."""
