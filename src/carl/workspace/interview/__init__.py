"""`carl env`: a few answers become a carl.yaml that `carl train` accepts."""
