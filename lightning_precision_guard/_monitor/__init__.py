"""When to check, the verdict, the reaction and the report."""
