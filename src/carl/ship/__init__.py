"""Using a trained model: asking it something, exporting it and uploading it."""
