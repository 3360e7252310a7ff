"""What a step returns, and how those values are weighted and merged."""
