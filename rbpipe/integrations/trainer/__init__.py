"""What ``ReplayDataModule`` does inside a Lightning trainer. ``hooks`` leads to the rest."""
