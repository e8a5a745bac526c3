"""Resonants: fitted, signed heads that predict task reward from coherence."""
