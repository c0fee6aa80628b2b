"""Reports to share. Each module's `render` takes the evidence and the verdict, and gives the file's text."""
