"""An MCP server that gives its client one sandbox."""
