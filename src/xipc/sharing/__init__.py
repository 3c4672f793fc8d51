"""Export and import: handles, names, the wire, and the leases behind them."""
