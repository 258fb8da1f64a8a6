"""Speed, memory and accuracy against peers. `docs/performance.md` lists the commands."""
