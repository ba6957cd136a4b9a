"""Records BabyAI's own bot as a Minari dataset, for configs/bc_babyai.yaml.

Needs: pip install 'minari>=0.5.4' h5py pillow minigrid jax
"""

import argparse
import contextlib
import io
import string

import gymnasium
import minari
import numpy as np
from minigrid.utils.baby_ai_bot import BabyAIBot
from tqdm import trange

ENV = "BabyAI-GoToLocal-v0"


def record(dataset_id, episodes):
    env = gymnasium.make(ENV)
    # Minari cannot save minigrid's own space for missions.
    mission = gymnasium.spaces.Text(256, charset=string.ascii_lowercase + " ,")
    space = gymnasium.spaces.Dict(env.observation_space.spaces | {"mission": mission})
    recorder = minari.DataCollector(env, observation_space=space)
    returns = np.zeros(episodes)
    for episode in trange(episodes, desc="Recording", unit=" episodes"):
        with contextlib.redirect_stdout(io.StringIO()):  # minigrid prints every rejected layout
            recorder.reset(seed=episode)
        bot, done = BabyAIBot(env), False
        while not done:
            _, reward, terminated, truncated, _ = recorder.step(int(bot.replan()))
            returns[episode] += reward
            done = terminated or truncated
    dataset = recorder.create_dataset(
        dataset_id,
        eval_env=env,
        algorithm_name="BabyAIBot",
        author="rbpipe",
        author_email="",
        code_permalink="examples/record_babyai.py",
        description=f"The BabyAI bot's solutions to {ENV}.",
    )
    recorder.close()
    print(f"{dataset_id}: {dataset.total_steps} steps, mean return {returns.mean():.3f}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset-id", default="babyai/goto-local-v0")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--episodes", type=int, default=5000)
    size.add_argument("--brief", action="store_const", dest="episodes", const=10, help="only 10")
    arguments = parser.parse_args(argv)
    if arguments.episodes < 1:
        parser.error("--episodes must be at least 1")
    if arguments.dataset_id in minari.list_local_datasets():
        parser.error(f"{arguments.dataset_id} exists. Pass another --dataset-id, or delete it.")
    record(arguments.dataset_id, arguments.episodes)


if __name__ == "__main__":
    main()
