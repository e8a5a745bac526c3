"""The keys with which a camp signs entitlements."""
