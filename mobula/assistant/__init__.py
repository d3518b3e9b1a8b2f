"""`mobula mcp`: teams and fleets for another assistant, which is a receiver with a ceiling and not the owner."""
