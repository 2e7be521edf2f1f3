"""The records of what the guard finds, the renderers above them, and the public ``Report`` above both."""
