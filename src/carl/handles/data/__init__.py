"""Data handles: files, bytes and downloads, read in bounded pieces."""
