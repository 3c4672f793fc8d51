"""A trainer's push to an inference engine, for any engine: the weights go by xipc, and only an
`Order` goes by the engine's own interface."""
