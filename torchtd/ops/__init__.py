"""The tensor vocabulary that both engines understand."""
