"""Chrome trace JSON, as Perfetto reads it."""
