"""Terminal, Markdown and HTML reports, and exports for other tools."""
