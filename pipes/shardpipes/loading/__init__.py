"""Where pipes meet loaders: torch's hooks, epochs, saved state and trainers."""
