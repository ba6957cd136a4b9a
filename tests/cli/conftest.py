from tests.datasets.conftest import babyai, episodes_file, own_folders

__all__ = ["babyai", "episodes_file", "own_folders"]
