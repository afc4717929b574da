"""Makes exports in reduced precisions from an fp32 one, keeping in float whatever accuracy needs."""
