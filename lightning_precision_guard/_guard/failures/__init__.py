"""What follows a real step that raises, or whose loss is not finite."""
