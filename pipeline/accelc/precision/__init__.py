"""Makes fp16 and int8 exports from an fp32 one, keeping in float whatever accuracy needs."""
