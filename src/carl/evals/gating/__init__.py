"""The check that a pull request runs: is the candidate a regression?"""
