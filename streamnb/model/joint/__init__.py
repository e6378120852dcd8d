"""Terms of the logit that read several features together."""
