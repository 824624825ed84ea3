"""A language model as the agent, through any OpenAI-compatible endpoint."""
