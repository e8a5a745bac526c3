"""What makes each paper's results, tables and figures."""
