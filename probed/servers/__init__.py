"""Model servers: recognising one, looking at what it holds, and asking it something."""
