"""What the trials so far say of every config: its damage, its time, and the noise."""
