"""The Lightning strategy and its precision plugin."""
