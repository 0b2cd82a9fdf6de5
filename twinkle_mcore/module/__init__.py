"""Training components that users name or construct."""
