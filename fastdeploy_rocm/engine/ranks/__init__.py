"""A model on several ranks: their processes, and the supervisor that schedules for them."""
