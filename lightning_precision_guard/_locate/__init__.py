"""The search for the code that causes a divergence."""
