"""Test-then-train runs and their reports. Private."""
