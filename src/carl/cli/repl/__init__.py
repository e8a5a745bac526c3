"""The REPL. The main thread keeps the prompt alive, and each line is a job in a thread."""
