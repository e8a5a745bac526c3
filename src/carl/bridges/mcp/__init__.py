"""CARL as an MCP server."""
