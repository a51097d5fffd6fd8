"""Load and save stock models, and speed them up from outside."""
