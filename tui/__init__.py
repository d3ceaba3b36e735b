"""What a person touches: the console and the headless commands. Internal."""
