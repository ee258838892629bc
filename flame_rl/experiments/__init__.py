"""Many runs at once: sweeps, searches, and the statistics that compare them."""
