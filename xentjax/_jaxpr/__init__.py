"""Reading a traced program: walking it, and finding source lines and layer names."""
