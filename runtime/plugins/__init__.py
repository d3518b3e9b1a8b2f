"""Agent files, skills, hooks and MCP servers."""
